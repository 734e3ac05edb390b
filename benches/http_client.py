"""A small client of the OpenAI API for the benchmarks, which times each chunk of a stream."""

import contextlib
import http.client
import json
import re
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


class Refused(Exception):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"{status}: {body!r}")
        self.status = status


@dataclass
class Answer:
    sent: float
    text: str = ""
    tokens: int = 0
    finish_reason: str | None = None
    # When each chunk with a choice came.
    arrivals: list[float] = field(default_factory=list)


def post(url: str, path: str, body: bytes) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=600)
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    return connection


@contextlib.contextmanager
def answering(url: str, request: Json) -> Iterator[http.client.HTTPResponse]:
    """The response to a chat if the request has messages, and to a completion if not."""
    path = "/v1/chat/completions" if "messages" in request else "/v1/completions"
    with contextlib.closing(post(url, path, json.dumps(request).encode())) as connection:
        response = connection.getresponse()
        if response.status != 200:
            raise Refused(response.status, response.read())
        yield response


def chat(url: str, request: Json) -> Answer:
    """The whole answer at once, which costs the client far less than a stream."""
    sent = time.perf_counter()
    with answering(url, request) as response:
        body = json.load(response)
    [choice] = body["choices"]
    tokens = body["usage"]["completion_tokens"]
    return Answer(sent, choice["message"]["content"], tokens, choice["finish_reason"], [time.perf_counter()])


def stream(url: str, request: Json, pause: float = 0) -> Answer:
    """`pause` is slept after each chunk."""
    answer = Answer(time.perf_counter())
    with answering(url, request | {"stream": True, "stream_options": {"include_usage": True}}) as response:
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise Refused(500, line)
            for choice in chunk["choices"]:
                answer.arrivals.append(time.perf_counter())
                answer.text += choice.get("text") or choice.get("delta", {}).get("content") or ""
                answer.finish_reason = choice.get("finish_reason")
            if chunk.get("usage"):
                answer.tokens = chunk["usage"]["completion_tokens"]
            if pause:
                time.sleep(pause)
    return answer


def metrics(url: str) -> dict[str, float]:
    """tokwren's, without their prefix."""
    with urllib.request.urlopen(f"{url}/metrics") as response:
        text = response.read().decode()
    return {name: float(value) for name, value in re.findall(r"^tokwren_(\S+) (\S+)$", text, re.MULTILINE)}


@contextlib.contextmanager
def serving(tokwren: str, *flags: str) -> Iterator[tuple[str, int]]:
    """Starts `tokwren serve` on a free port of loopback, and gives its URL and its process id."""
    with subprocess.Popen([tokwren, "serve", "--port=0", *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            log = ""
            while not (found := re.search(r"at (http://\S+)/v1", log)):
                line = process.stderr.readline()
                if not line:
                    raise RuntimeError(log)
                log += line
            yield found[1], process.pid
        finally:
            process.kill()
