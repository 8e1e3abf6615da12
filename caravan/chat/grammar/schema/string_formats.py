"""A pattern for each `format` that is enforced.

Where pydantic or zod takes less than a format's RFC, the pattern keeps to what they take.
"""

_YEAR = r"(?:000[1-9]|00[1-9]\d|0[1-9]\d\d|[1-9]\d{3})"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = rf"(?:{_YEAR}-(?:{_DAY})|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_CLOCK = rf"{_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?"
_ZONE = f"(?:Z|[+-]{_MINUTE})"
_HOURS = r"T(?:\d{1,5}H(?:\d{1,6}M(?:\d{1,8}S)?)?|\d{1,6}M(?:\d{1,8}S)?|\d{1,8}S)"
_DAYS = r"(?:\d{1,4}Y(?:\d{1,4}M(?:\d{1,6}D)?)?|\d{1,4}M(?:\d{1,6}D)?|\d{1,6}D)"

_HEX = "[0-9a-fA-F]"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"


def _hex_groups(low: int, high: int) -> str:
    groups = f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{max(low - 1, 0)},{high - 1}}})"
    return groups + "?" * (low == 0) if high else ""


_SHORT_IPV6 = (f"{_hex_groups(n, n)}::{_hex_groups(0, 7 - n)}" for n in range(8))
_IPV6 = f"(?:{_hex_groups(8, 8)}|{'|'.join(_SHORT_IPV6)})"
_IPV4_PREFIXED = rf"{_IPV4}/(?:3[0-2]|[12]?\d)"
_IPV6_PREFIXED = rf"{_IPV6}/(?:12[0-8]|1[01]\d|[1-9]?\d)"

_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_MAILBOX = r"[\w+-]+(?:['.][\w+-]+)*"
_URL_CHAR = rf"(?:[\w.~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
# A host that ends in a number is read as an address.
_HOST = rf"(?:(?:[a-zA-Z0-9][\w-]*\.)*[a-zA-Z][\w-]*|{_IPV4}|\[{_IPV6}\])"
_PORT = r"(?:[1-5]?\d{1,4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_PATH = f"(?:/{_URL_CHAR}*)*"
_AUTHORITY_AND_PATH = rf"//(?:[\w.~-]+(?::[\w.~-]+)?@)?{_HOST}(?::{_PORT})?{_PATH}"
_QUERY = rf"(?:\?(?:{_URL_CHAR}|[/?])*)?(?:#(?:{_URL_CHAR}|[/?])*)?"
_SCHEME = "[a-z][a-z0-9+.-]*"
_URI = (
    f"(?:(?!file:){_SCHEME}:{_AUTHORITY_AND_PATH}"
    f"|(?!(?:https?|wss?|ftp):){_SCHEME}:(?:///)?{_URL_CHAR}+{_PATH}){_QUERY}"
)


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_BODIES = {
    "date": _DATE,
    "date-time": f"{_DATE}T{_CLOCK}{_ZONE}",
    "time": f"{_CLOCK}{_ZONE}",
    "duration": rf"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|\d{{1,4}}W)",
    "email": rf"(?=[^@]{{1,64}}@)(?=.{{1,254}}$){_MAILBOX}@(?:{_LABEL}\.)+[a-zA-Z]{{2,63}}",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "uri": _URI,
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_PREFIXED,
    "ipv6interface": _IPV6_PREFIXED,
    "ipvanyinterface": f"{_IPV4_PREFIXED}|{_IPV6_PREFIXED}",
    "base64": "(?:[a-zA-Z0-9+/]{4})*(?:[a-zA-Z0-9+/][AQgw]==|[a-zA-Z0-9+/]{2}[AEIMQUYcgkosw048]=)?",
    "fraction": r"-?\d+(?:/[1-9]\d*|\.\d+)?",
}
_PATTERNS = {name: f"^(?:{body})$" for name, body in _BODIES.items()}
_HTTP_URL = f"^https?:{_AUTHORITY_AND_PATH}{_QUERY}$"
_HTTP_URL_MAX_LENGTH = 2083  # the only sign in its schema that a URI is pydantic's HttpUrl


def format_pattern(name: str, max_length: int | None) -> str | None:
    """None for a format such as `path` or `password`, which is a note and not a rule."""
    return _HTTP_URL if (name, max_length) == ("uri", _HTTP_URL_MAX_LENGTH) else _PATTERNS.get(name)
