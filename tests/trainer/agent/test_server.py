"""An agent, as its driver and as a stranger meet it."""

import json
import urllib.error
import urllib.request

import psutil
import pytest


def test_an_agent_tells_and_does_nothing_without_the_token(new_run):
    run = new_run(nodes=1)
    hang = run.faults.add("hang", 0, phase="connecting")
    run.start().reach(hang)
    (agent,) = psutil.Process(run.process.pid).children()
    config = json.loads(agent.environ()["STEADYTUNE_AGENT"])
    (address,) = (each.laddr for each in agent.net_connections() if each.fd == config["localSocket"])
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    order = json.dumps({"jobUid": config["jobUid"], "attempt": 9, "action": "exit"}).encode()

    assert address.ip == "127.0.0.1"
    assert direct.open(f"http://127.0.0.1:{address.port}/healthz").read() == b"ok"
    for path, body in (("report", None), ("order", order)):
        for headers in ({}, {"Authorization": f"Bearer {config['tokenHash']}"}):
            with pytest.raises(urllib.error.HTTPError, match="401"):
                direct.open(urllib.request.Request(f"http://127.0.0.1:{address.port}/{path}", body, headers))
    assert run.process.poll() is None
