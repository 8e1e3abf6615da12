"""The secret that admits a machine to a cluster. Whoever has it can run code on all of them."""

import os
import re

from caravan.errors import UserError

TOKEN_VARIABLE = "CARAVAN_CLUSTER_TOKEN"


def given_token(flag: str | None = None) -> str | None:
    """From the flag or else the environment, which then no longer has it."""
    variable = os.environ.pop(TOKEN_VARIABLE, None)
    source, token = (TOKEN_VARIABLE, variable) if flag is None else ("--token", flag)
    if token is None:
        return None
    if not re.fullmatch(r"[!-~]{16,1024}", token := token.strip()):
        raise UserError(
            f"{source} should be 16 to 1,024 visible ASCII characters, "
            "such as `openssl rand -hex 16` prints"
        )
    return token
