"""The few API calls that the operator makes.

Bodies are plain dicts: the client's typed calls reject `nvidia.com/gpu: 1` and newer pod fields.
"""

import json
from contextlib import suppress
from typing import Any

from kubernetes.aio.client import ApiClient

from steadytune.spec import API_VERSION, PLURAL

Object = dict[str, Any]
TIMEOUT_SECONDS = 15.0


class ApiError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Conflict(ApiError):
    """The object exists already, or has changed since it was read."""


def core(namespace: str, plural: str, name: str = "") -> str:
    return f"/api/v1/namespaces/{namespace}/{plural}/{name}".rstrip("/")


def job_path(namespace: str, name: str) -> str:
    return f"/apis/{API_VERSION}/namespaces/{namespace}/{PLURAL}/{name}"


ALL_JOBS = f"/apis/{API_VERSION}/{PLURAL}"


class Kube:
    def __init__(self, client: ApiClient) -> None:
        self._client = client

    async def get(self, path: str) -> Object | None:
        try:
            return await self._call("GET", path)
        except ApiError as error:
            if error.code != 404:
                raise
        return None

    async def list(self, path: str, **query: str) -> list[Object]:
        items: list[Object] = (await self._call("GET", path, None, **query))["items"]
        return items

    async def create(self, path: str, body: Object) -> Object:
        # Strict, so that a misspelt field in a pod template is an error and is not dropped.
        return await self._call("POST", path, body, fieldValidation="Strict")

    async def replace(self, path: str, body: Object) -> Object:
        return await self._call("PUT", path, body)

    async def patch(self, path: str, body: Object) -> Object:
        return await self._call("PATCH", path, body)

    async def delete(self, path: str, uid: str) -> None:
        try:
            await self._call("DELETE", path, {"preconditions": {"uid": uid}})
        except ApiError as error:
            if error.code not in (404, 409):
                raise

    async def _call(self, method: str, path: str, body: Object | None = None, **query: str) -> Object:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = await self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = await self._client.call_api(*request, _request_timeout=TIMEOUT_SECONDS)
        content = await response.read()
        if response.status >= 300:
            message = content.decode(errors="replace")
            with suppress(ValueError, KeyError):
                message = json.loads(content)["message"]
            raise (Conflict if response.status == 409 else ApiError)(response.status, message)
        result: Object = json.loads(content)
        return result
