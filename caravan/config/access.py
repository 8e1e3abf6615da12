"""The `access` section: who may call the API, how often, and from which web pages."""

# ruff: noqa: RUF012 (pydantic copies a default for each instance)

import re
from typing import Self

from pydantic import PrivateAttr, field_validator, model_validator

from caravan.config.fields import Count, Section, SettingError, Text
from caravan.config.keys import ADMIN_KEYS_VARIABLE, keys_in_environment, keys_in_file


class AccessConfig(Section):
    """Keys are not settings: a config is shown, logged and committed in too many places."""

    api_key_file: Text | None = None
    requests_per_minute: Count | None = None
    concurrent_requests: Count | None = None
    share_cache: bool = False
    cors_origins: list[str] = []
    admin_key_file: Text | None = None
    _given: frozenset[bytes] = PrivateAttr(frozenset())  # by flags and variables
    _given_admin: frozenset[bytes] = PrivateAttr(frozenset())
    _in_files: tuple[frozenset[bytes], ...] = PrivateAttr((frozenset(), frozenset()))

    @property
    def key_digests(self) -> frozenset[bytes]:
        return self._given | self._in_files[0]

    @property
    def admin_digests(self) -> frozenset[bytes]:
        return self._given_admin | self._in_files[1]

    def add_keys(self, digests: frozenset[bytes], *, admin: bool = False) -> None:
        if admin:
            self._given_admin |= digests
        else:
            self._given |= digests

    def add_keys_in_environment(self) -> None:
        self.add_keys(keys_in_environment())
        self.add_keys(keys_in_environment(ADMIN_KEYS_VARIABLE), admin=True)

    def read_key_files(self) -> None:
        files = self.api_key_file, self.admin_key_file
        self._in_files = tuple(keys_in_file(file) if file else frozenset() for file in files)

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _split_origins(cls, origins: object) -> object:
        return origins.split(",") if isinstance(origins, str) else origins

    @field_validator("cors_origins")
    @classmethod
    def _as_browsers_send_them(cls, given: list[str]) -> list[str]:
        origins = [origin.strip().lower().removesuffix("/") for origin in given]
        for origin in origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
                raise SettingError(f"{origin!r} should be * or like https://example.com:8443")
        return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", o) for o in origins]

    @model_validator(mode="after")
    def _read_keys(self) -> Self:
        """Keys are read now, since an ingress's node may have neither the file nor the variable."""
        self.add_keys_in_environment()
        self.read_key_files()
        return self
