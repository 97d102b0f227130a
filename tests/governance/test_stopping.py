import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from folder import MODEL, SCRIPTED, SMALL, complete, eventually

BODY = {"model": MODEL, "prompt": "Hi", "ignore_eos": True, "stream": True}


def test_a_signal_lets_running_requests_end(serve, fresh):
    with serve(*SCRIPTED, *SMALL, "--drain", "5m", data_dir=fresh.path) as server:
        with server.http.stream("POST", "/v1/completions", json=BODY | {"max_tokens": 40}) as stream:
            lines = stream.iter_lines()
            next(lines)
            server.process.terminate()
            assert "data: [DONE]" in list(lines)
        assert server.process.wait(30) == 0
    record = fresh.records()[-1]
    assert (record["outcome"], record["tokens"]["output"]) == ("completed", 40)


@pytest.mark.parametrize(("drain", "is_repeated"), [("1ms", False), ("5min", True)])
def test_requests_that_are_cut_are_recorded_as_cancelled(serve, fresh, drain, is_repeated):
    flags = ("--max-context", 4096, "--kv-memory", "512MiB", "--drain", drain)
    with serve(*SCRIPTED, *flags, data_dir=fresh.path) as server, ThreadPoolExecutor() as pool:
        unstreamed = pool.submit(complete, server, max_tokens=4000)
        with server.http.stream("POST", "/v1/completions", json=BODY | {"max_tokens": 4000}) as stream:
            lines = stream.iter_lines()
            for _ in range(20):
                next(lines)
            server.process.send_signal(signal.SIGINT)
            if is_repeated:
                eventually(lambda: "stopping" in server.stderr())
                with pytest.raises(httpx.TransportError):
                    server.http.get("/health")
                server.process.terminate()
            assert server.process.wait(30) == 0
        assert isinstance(unstreamed.exception(), httpx.TransportError)
    records = [record for record in fresh.records() if record["route"] == "POST /v1/completions"]
    assert [(r["outcome"], r["tokens"]["output"] > 0) for r in records] == [("cancelled", True)] * 2
    fresh.run("audit", "verify")
