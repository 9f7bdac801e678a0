"""Runs the real `diffusers serve` in a subprocess or a thread, on loopback."""

import base64
import io
import json
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import psutil
import transformers
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.support import saved_models
from tests.support.tiny import make_case

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def build_servable_sd3():
    """Return a small SD3 pipeline with all three text encoders, which the server requires."""
    config = transformers.T5Config(vocab_size=54, d_model=12, d_kv=4, d_ff=4, num_layers=1, num_heads=1)
    components = saved_models.build_sd3().components | {"transformer": make_case("sd3", depth=4, sample_size=8).model}
    t5_components = {"text_encoder_3": transformers.T5EncoderModel(config), "tokenizer_3": components["tokenizer"]}
    return diffusers.StableDiffusion3Pipeline(**components | t5_components)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class ServerClient:
    def __init__(self, port, model_id):
        self.port, self.model_id = port, model_id

    def send_request(self, path, body=None, headers=None):
        """Return the status and the text of the response."""
        data = None if body is None else json.dumps(body).encode()
        try:
            response = OPENER.open(urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data, headers or {}))
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def request_generation(self, prompt, waits=True, **parameters):
        """Return the status and the JSON of the response."""
        body = {"model": self.model_id, "inputs": {"prompt": prompt}, "parameters": parameters}
        headers = {"Prefer": "wait=120"} if waits else {}
        status, text = self.send_request("/v1/generations", body | {"response_format": "b64_json"}, headers)
        return status, json.loads(text)

    def request_pixels(self, prompt, **parameters):
        status, response = self.request_generation(prompt, **parameters)
        assert status == 201, response
        return np.array(Image.open(io.BytesIO(base64.b64decode(response["outputs"]["image"][0]["base64"]))))

    def read_metrics(self):
        """Return the value of each sample, by its name followed by its label values."""
        families = text_string_to_metric_families(self.send_request("/metrics")[1])
        return {" ".join([x.name, *x.labels.values()]): x.value for family in families for x in family.samples}


@contextmanager
def run_server_thread(run_command, model_id):
    """Yield a client of the server that `run_command(port_flags)` runs in a thread of this process."""
    import uvicorn

    servers, port = [], find_free_port()

    class RecordedServer(uvicorn.Server):
        def __init__(self, config):
            super().__init__(config)
            servers.append(self)

    with mock.patch.object(uvicorn, "Server", RecordedServer), ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_command, ["--port", str(port)])
        try:
            while not (servers and servers[0].started):
                assert not future.done(), future.result()
                time.sleep(0.05)
            yield ServerClient(port, model_id)
        finally:
            for server in servers:
                server.should_exit = True


@contextmanager
def run_server(model, directory, command=("examples/serve.py",)):
    """Yield the server's process, and a function that sends one request and returns the image's pixels."""
    port = find_free_port()
    flags = [
        model,
        "--port",
        str(port),
        "--dtype",
        "fp32",
        "--device-map",
        "cpu",
        "--output-dir",
        directory / "outputs",
    ]

    def request_image(**parameters):
        body = {"model": Path(model).name, "inputs": {"prompt": "a cat"}, "parameters": parameters}
        data = json.dumps(body | {"response_format": "b64_json"}).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/generations", data, {"Prefer": "wait=120"})
        (image,) = json.load(OPENER.open(request))["outputs"]["image"]
        return Image.open(io.BytesIO(base64.b64decode(image["base64"]))).tobytes()

    with (directory / "log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, *command, *flags], stdout=log, stderr=log, cwd=Path(__file__).parents[2]
        )
    try:
        while True:
            assert server.poll() is None, (directory / "log").read_text()
            with suppress(urllib.error.URLError):
                OPENER.open(f"http://127.0.0.1:{port}/health")
                break
            time.sleep(0.2)
        yield psutil.Process(server.pid), request_image
    finally:
        server.kill()
        server.wait()
