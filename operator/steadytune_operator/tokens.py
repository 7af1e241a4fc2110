"""Each job's bearer token, derived from one key so that a restarted operator has them all again."""

import base64
import hmac
import secrets
from contextlib import suppress

from steadytune_operator.kube import Conflict, Kube, core

SECRET = "steadytune-key"


async def load_key(kube: Kube, namespace: str) -> bytes:
    while (secret := await kube.get(core(namespace, "secrets", SECRET))) is None:
        body = {"metadata": {"name": SECRET}, "immutable": True, "stringData": {"key": secrets.token_hex(32)}}
        with suppress(Conflict):
            await kube.create(core(namespace, "secrets"), body)
    return base64.b64decode(secret["data"]["key"])


def job_token(key: bytes, job_uid: str) -> str:
    return hmac.new(key, job_uid.encode(), "sha256").hexdigest()
