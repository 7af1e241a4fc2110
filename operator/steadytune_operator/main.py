"""Wires kopf to the controller.

kopf only watches. Its event handlers are never retried, and its timers and daemons add a finalizer that
would block deletion once the operator is gone. So handlers just wake the controller, and pods go by
owner reference.
"""

import asyncio
import itertools
import logging
import os
from contextlib import suppress
from typing import Any

import aiohttp
import kopf
import prometheus_client
from kubernetes.aio import client, config

from steadytune import __version__
from steadytune.spec import GROUP, KIND, PLURAL, VERSION
from steadytune_operator.controller import Controller
from steadytune_operator.kube import ALL_JOBS, ApiError, Kube
from steadytune_operator.pods import UID_LABEL
from steadytune_operator.reconcile import Context
from steadytune_operator.tokens import load_key

log = logging.getLogger(__name__)

METRICS_PORT, HEALTH_PORT = 8080, 8081


def _handlers(controller: Controller, kube: Kube) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def login(**arguments: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_service_account(**arguments) or kopf.login_with_kubeconfig(**arguments)

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def job_changed(meta: kopf.Meta, type: str | None, **_: Any) -> None:
        version = None if type == "DELETED" else meta["resourceVersion"]
        controller.touch((meta["namespace"], meta["name"]), version)

    @kopf.on.event("v1", "pods", registry=registry)
    async def pod_changed(meta: kopf.Meta, **_: Any) -> None:
        for owner in meta.get("ownerReferences", []):
            if owner["kind"] == KIND:
                controller.touch((meta["namespace"], owner["name"]))

    @kopf.on.probe(id="api", registry=registry)
    async def probe(**_: Any) -> None:
        """kopf would report health with its watch refused. An outage is not ours to fix by restarting."""
        try:
            with suppress(aiohttp.ClientError, TimeoutError):
                await asyncio.wait_for(kube.list(ALL_JOBS, limit="1"), 2)
        except ApiError as error:
            if error.code in (401, 403, 404):
                raise kopf.PermanentError(f"Cannot list {PLURAL}: {error}") from None

    return registry


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.persistence.finalizer = f"{GROUP}/unused"
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.watching.label_selectors["v1", "pods"] = UID_LABEL
    # Without these, a watch on a dead connection stays silent for ever.
    settings.watching.server_timeout = 60
    settings.watching.client_timeout = 70
    settings.watching.connect_timeout = 10
    settings.networking.error_backoffs = itertools.repeat(2)
    return settings


async def _await_crd(kube: Kube) -> None:
    """kopf looks for the CRD only once."""
    while await kube.get(f"{ALL_JOBS}?limit=1") is None:
        log.warning("The %s CRD is not installed yet.", KIND)
        await asyncio.sleep(2)


async def serve() -> None:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config()
    else:
        await config.load_kube_config()
    async with (
        client.ApiClient() as api,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
    ):
        kube = Kube(api)
        await _await_crd(kube)
        key = await load_key(kube, os.environ["POD_NAMESPACE"])
        controller = Controller(Context(kube, session, key, os.environ["STEADYTUNE_TRAINER_IMAGE"]))
        prometheus_client.start_http_server(METRICS_PORT)
        log.info("steadytune %s is watching %s in all namespaces.", __version__, PLURAL)
        try:
            await kopf.operator(
                registry=_handlers(controller, kube),
                settings=_settings(),
                standalone=True,
                clusterwide=True,
                liveness_endpoint=f"http://0.0.0.0:{HEALTH_PORT}/healthz",
            )
        finally:
            controller.close()


def main() -> None:
    if missing := [name for name in ("POD_NAMESPACE", "STEADYTUNE_TRAINER_IMAGE") if name not in os.environ]:
        raise SystemExit(f"Set {' and '.join(missing)}, as the Helm chart does.")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    for chatty in ("kopf", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    asyncio.run(serve())
