"""`Server` against the local model, through a real llama-server and a stand-in for vLLM and SGLang.

Both listen on the loopback address. The stand-in answers as their source says that they do.
"""

import json
import re
import socket
import subprocess
import threading
import time
import traceback
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch

import lmcredit as lc
from benchmarks.llama_cpp import program, write_gguf
from lmcredit.episodes.record import Sampling
from lmcredit.model.forking import Fork
from lmcredit.model.server.protocol import _align

KEY = "made-up-key-1234"
PROMPTS = ["Hello", "é"]
FILTERS = [{"temperature": 0.7}, {"temperature": 1.5}, {"top_k": 5}, {"top_p": 0.6}]


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(value_head=None)


def mostly_low(completion_ids, **_):
    return [float(sum(token < 130 for token in ids) > 1) for ids in completion_ids]


def explain(model, episodes, budget):
    limits = {"max_new_tokens": 3, "on_truncation": "end", "budget": budget}
    return lc.explain(model, episodes, mostly_low, seed=0, **limits)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Imitation(ThreadingHTTPServer):
    """A bigram model with the tiny model's vocabulary. `faults` override a request's fields."""

    request_queue_size = 128
    logits = np.random.default_rng(0).normal(0, 1.5, (258, 258))

    def __init__(self, tokenizer, mode="raw", **faults):
        super().__init__(("127.0.0.1", 0), Handler)
        self.tokenizer, self.mode, self.faults = tokenizer, mode, faults
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.keys, self.status = [], set(), lambda: 200

    def complete(self, asked):
        defaults = {"top_k": 20, "temperature": 0.6, "logit_bias": {}}  # a checkpoint's
        asked = defaults | asked | self.faults
        ids, rng = list(asked["prompt"]), np.random.default_rng(asked.get("seed", 0))
        logprobs, tops, reason = [], [], "length"
        while len(logprobs) < asked["max_tokens"] and reason == "length":
            raw = self.logits[ids[-1]]
            scaled = raw.copy()
            for token, bias in asked["logit_bias"].items():
                scaled[int(token)] += bias
            scaled /= asked["temperature"]
            lowest = np.sort(scaled)[-asked["top_k"]] if asked["top_k"] > 0 else -np.inf
            kept = np.where(scaled < lowest, -9999, scaled)
            ids.append(int(np.argmax(kept + rng.gumbel(size=258))))
            told = {"raw": raw, "tempered": scaled, "processed": kept, "logits": raw}[self.mode]
            told = told if self.mode == "logits" else told - np.logaddexp.reduce(told)
            logprobs.append(told[ids[-1]])
            best = [ids[-1], *np.argsort(-told)[: asked["logprobs"]]]
            tops.append({f"token_id:{token}": told[token] for token in best})
            reason = "stop" if ids[-1] in {0, 1, *asked.get("stop_token_ids", ())} else reason
        size, new = len(asked["prompt"]), ids[len(asked["prompt"]) :]
        if asked.get("echo"):
            logprobs = [None, *self.logprobs(ids[:size]), *logprobs]
        choice = {"text": self.tokenizer.decode(new), "finish_reason": reason}
        choice["logprobs"] = {"token_logprobs": logprobs, "top_logprobs": tops}
        choice["token_ids"] = new if asked["return_token_ids"] else None
        usage = {"prompt_tokens": size + asked.get("adds", 0), "completion_tokens": len(new)}
        return {"choices": [choice], "usage": usage}

    def logprobs(self, ids, temperature=1.0):
        return torch.tensor(self.logits / temperature).log_softmax(1)[ids[:-1], ids[1:]].tolist()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(lambda: {"data": [{"id": "bigram", "max_model_len": 2000}]})

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(asked)
        self.answer(lambda: self.server.complete(asked))

    def answer(self, result):
        key, status = self.headers["Authorization"], self.server.status()
        self.server.keys.add(key)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        error = {"error": {"message": f"\x1b[2J not for {key}"}}
        self.wfile.write(json.dumps(result() if status == 200 else error).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def imitate(model):
    started = []

    def start(*args, **faults):
        started.append(Imitation(model.tokenizer, *args, **faults))
        threading.Thread(target=started[-1].serve_forever, args=(0.01,), daemon=True).start()
        return started[-1]

    yield start
    for server in started:
        server.shutdown()
        server.server_close()


def assert_bigram_logprobs(fake, episodes):
    rows = zip(episodes.prompt_ids, episodes.completion_ids, strict=True)
    expected = [x for p, c in rows for x in fake.logprobs(p[-1:] + c, episodes.temperature)]
    assert episodes.logprobs[episodes.mask].tolist() == pytest.approx(expected, abs=1e-5)


def test_it_samples_unfiltered_whatever_the_servers_defaults(imitate, model):
    fake = imitate()
    server = lc.Server(fake.url, model.tokenizer)
    episodes = server.sample(PROMPTS, 60, 8, seed=0, columns={"answer": [1, 2]})
    assert_bigram_logprobs(fake, episodes)
    assert episodes.sampling_logprobs.equal(episodes.logprobs)
    assert episodes.logprobs.min() < -7
    assert episodes.columns == {"answer": [1] * 8 + [2] * 8}
    assert episodes.prompts == ["Hello"] * 8 + ["é"] * 8 and len(episodes.groups.unique()) == 2
    # Token 1 is an end token that only the server knows.
    assert episodes.truncated.tolist() == [ids[-1] > 1 for ids in episodes.completion_ids]
    assert episodes.sampling.stop_token_ids == {0, 1}
    assert server.sample(PROMPTS, 60, 8, seed=0).token_ids.equal(episodes.token_ids)

    elsewhere = replace(episodes, sampling_logprobs=None)
    torch.testing.assert_close(server.sampling_odds(elsewhere), server.sampling_odds(episodes))
    with pytest.raises(ValueError, match="only at temperature 1"):
        server.sampling_odds(replace(elsewhere, temperature=0.5))
    with pytest.raises(ValueError, match="context of 2000"):
        server.sample("a", 2000)


@pytest.mark.parametrize("mode", ["raw", "tempered", "processed"])
def test_a_setting_that_its_logprobs_leave_out_is_refused(imitate, model, mode):
    fake = imitate(mode)
    server = lc.Server(fake.url, model.tokenizer)
    if mode == "raw":
        with pytest.raises(ValueError, match="leave out the temperature"):
            server.sample("a", temperature=0.7)
    else:
        assert_bigram_logprobs(fake, server.sample("a", temperature=0.7))
    if mode == "processed":
        episodes = server.sample("a", top_k=2)
        assert episodes.logprobs is None and episodes.sampling_logprobs.min() > -5
    else:
        with pytest.raises(ValueError, match="leave out top_p and top_k"):
            server.sample("a", top_k=2)
    assert len(set(server.sample("a", temperature=0).texts)) == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"top_k": 40}, "does not sample from its own log-probs"),
        ({"temperature": 0.6}, "does not sample from its own log-probs"),
        ({"seed": 1}, "same text for every seed"),
        ({"mode": "logits"}, "logits in their place"),
        ({"return_token_ids": False}, "no token ids"),
        ({"logit_bias": {}}, "ignores logit_bias"),
        ({"adds": 1}, "cuts prompts, or adds to them"),
    ],
    ids=str,
)
def test_a_server_that_would_give_wrong_credit_is_refused(imitate, model, fault, message):
    with pytest.raises(ValueError, match=message):
        lc.Server(imitate(**fault).url, model.tokenizer)


def test_another_tokenizer_or_model_name_is_refused(imitate, model):
    fake = imitate()
    with pytest.raises(ValueError, match=r"model is 'big'.*bigram"):
        lc.Server(fake.url, model.tokenizer, model="big")
    fake.tokenizer = type("Shifted", (), {"decode": lambda _, ids: chr(ids[0])})()
    with pytest.raises(ValueError, match="served model's own tokenizer"):
        lc.Server(fake.url, model.tokenizer)


def test_a_server_of_another_kind_is_refused(imitate, model):
    fake = imitate()
    fake.complete = lambda _: {"result": "fine"}
    with pytest.raises(ValueError, match=r"does not answer as.*'choices'"):
        lc.Server(fake.url, model.tokenizer)


def test_a_busy_server_costs_only_time(imitate, model):
    fake, loading = imitate(), iter([503, 503])
    fake.status = lambda: next(loading, 200)
    server = lc.Server(fake.url, model.tokenizer, concurrency=4)
    whole = server.sample(PROMPTS, seed=0)
    statuses = iter([200] * 5 + [429] * 10 + [503])
    fake.status = lambda: next(statuses, 200)
    assert server.sample(PROMPTS, seed=0).token_ids.equal(whole.token_ids)
    assert next(statuses, None) is None


def test_a_server_that_comes_back_with_another_model_is_refused(imitate, model):
    fake = imitate()
    server, complete = lc.Server(fake.url, model.tokenizer), fake.complete
    fake.complete = lambda asked: complete(asked) | {"model": "trigram"}
    with pytest.raises(ValueError, match=r"another model.*trigram"):
        server.sample("a")


def test_an_address_where_nothing_listens_fails_without_waiting(model):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match=r"127\.0\.0\.1"):
            lc.Server(f"http://127.0.0.1:{reserved.getsockname()[1]}", model.tokenizer)


def test_a_failed_run_keeps_its_rows_and_resumes(imitate, model, tmp_path):
    fake, journal = imitate(), tmp_path / "run.jsonl"
    whole = lc.Server(fake.url, model.tokenizer).sample(PROMPTS, seed=0)
    server = lc.Server(fake.url, model.tokenizer, journal=journal, patience=0, concurrency=1)
    with pytest.raises(ValueError, match="pass seed="):
        server.sample(PROMPTS)
    statuses = iter([200] * 6)
    fake.status = lambda: next(statuses, 429)
    with pytest.raises(ConnectionError, match="429") as failure:
        server.sample(PROMPTS, seed=0)
    assert failure.value.episodes.completion_ids == whole.completion_ids[:6]

    with journal.open("a") as file:
        file.write('\n["a line that a crash cut sh')
    fake.status = lambda: 200
    for missing in (10, 0):
        server = lc.Server(fake.url, model.tokenizer, journal=journal)
        fake.requests.clear()
        assert server.sample(PROMPTS, seed=0).logprobs.equal(whole.logprobs)
        assert len(fake.requests) == missing
    assert server.sample(PROMPTS, seed=1).texts != whole.texts

    fake.logits = fake.logits * 2
    with pytest.raises(ValueError, match="other weights"):
        lc.Server(fake.url, model.tokenizer, journal=journal)


def test_explain_resumes(imitate, model, tmp_path):
    fake = imitate()
    server = lc.Server(fake.url, model.tokenizer)
    episodes = server.sample("a", 3, 2, seed=0)
    fake.requests.clear()
    whole, needed = explain(server, episodes, budget=80), len(fake.requests)

    server = lc.Server(
        fake.url, model.tokenizer, journal=tmp_path / "run", patience=0, concurrency=1
    )
    statuses = iter([200] * (needed - 10))
    fake.status = lambda: next(statuses, 503)
    with pytest.raises(ConnectionError):
        explain(server, episodes, budget=80)
    fake.status = lambda: 200
    fake.requests.clear()
    assert explain(server, episodes, budget=80).advantages.equal(whole.advantages)
    assert len(fake.requests) in (10, 11)  # a fork is two requests, and is kept only whole


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "my data"}\n', "not a journal"),
        (b"\xff\x00", "not a journal"),
        (b'{"format": "lmcredit server journal", "version": 2}', "a later lmcredit"),
    ],
)
def test_another_file_is_left_alone(imitate, model, tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        lc.Server(imitate().url, model.tokenizer, journal=tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == content


def test_a_key_goes_to_the_server_and_nowhere_else(imitate, model, tmp_path, monkeypatch):
    fake, journal = imitate(), tmp_path / "run.jsonl"
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key-for-another-service")
    lc.Server(fake.url, model.tokenizer)
    monkeypatch.setenv("LMCREDIT_API_KEY", KEY + "\n")
    server = lc.Server(fake.url, model.tokenizer, journal=journal, patience=0)
    assert fake.keys == {"Bearer none", f"Bearer {KEY}"}
    credit = explain(server, server.sample("a", 3, 1, seed=0), budget=30)
    credit.page().save(tmp_path / "page.html")
    shown = [repr(server), repr(credit), *(path.read_text("utf-8") for path in tmp_path.iterdir())]
    for status, kind in [(401, PermissionError), (400, ValueError), (500, ConnectionError)]:
        fake.status = lambda status=status: status
        with pytest.raises(kind, match=r"not for Bearer \[api_key\]") as failure:
            server.sample("a", seed=1)
        assert failure.value.__context__ is None
        shown += traceback.format_exception(failure.value)
    for url in (fake.url.replace("//", f"//me:{KEY}@"), f"{fake.url}?key={KEY}"):
        with pytest.raises(ValueError, match="as api_key") as failure:
            lc.Server(url, model.tokenizer)
        shown.append(str(failure.value))
    assert not [text for text in shown if KEY in text or "\x1b" in text]


def test_a_logprob_that_fits_two_places_is_given_to_neither():
    entries = [
        {"id": i, "logprob": -1.0, "top_logprobs": [{"id": i, "logprob": 0}]} for i in (5, 7)
    ]
    drafted = {"id": 9, "logprob": 0.0, "top_logprobs": []}
    draws = _align([5, 7, 7, 9], [*entries, drafted])
    assert [draw is not None for draw in draws] == [True, False, False, False]


@pytest.fixture(scope="module")
def llama(model, tmp_path_factory):
    """Starts llama-server, with its own filters left on. Gives its address and its process."""
    if not program("llama-server"):
        pytest.skip("llama-server is not installed: make llama")
    folder = tmp_path_factory.mktemp("llama")
    write_gguf(model.lm, model.tokenizer, folder / "tiny.gguf")

    @contextmanager
    def start(port):
        url = f"http://127.0.0.1:{port}"
        command = [program("llama-server"), "-m", folder / "tiny.gguf", "--host", "127.0.0.1"]
        command += f"--port {port} -t 1 -np 4 -c 2048 -ctk f32 -ctv f32 -fa off".split()
        command += ["--cache-ram", "0", "--repeat-penalty", "1.5", "--api-key", KEY]
        with open(folder / f"{port}.log", "w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            for _ in range(1200):
                assert process.poll() is None, (folder / f"{port}.log").read_text()
                with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
                    break
                time.sleep(0.1)
            yield url, process
        finally:
            process.kill()
            process.wait()

    return start


@pytest.fixture(scope="module")
def served(llama, model):
    with llama(free_port()) as (url, _):
        yield lc.Server(url, model.tokenizer, api_key=KEY, concurrency=4, patience=10)


@pytest.mark.integration
@pytest.mark.parametrize("settings", [{}, *FILTERS], ids=str)
def test_llama_gives_the_local_logprobs(served, model, settings):
    # Random bytes are mostly no UTF-8, of which llama-server reports only some tokens.
    episodes = served.sample(PROMPTS, 12, 3, seed=0, **settings)
    assert any("\N{REPLACEMENT CHARACTER}" in text for text in episodes.texts)
    assert (episodes.lengths == 12)[episodes.truncated].all()
    local, elsewhere = model.sampling_odds(episodes), replace(episodes, sampling_logprobs=None)
    for odds in (served.sampling_odds(episodes), served.sampling_odds(elsewhere)):
        # A token on top-p's very edge may fall on the other side of it.
        close = (odds.taken - local.taken).abs() < 0.005
        assert (~close).sum() <= ("top_p" in settings)
        torch.testing.assert_close(odds.other.exp(), 1 - odds.taken.exp())


@pytest.mark.integration
@pytest.mark.parametrize("settings", [{}, {"top_k": 3}, {"top_p": 0.3}], ids=str)
def test_llamas_forks_follow_the_model_without_the_token_taken(served, model, settings):
    context, count, sampling = [40, 41, 42], 200, Sampling(**settings)
    chances, ranked = (
        model.lm(torch.tensor([context])).logits[0, -1].softmax(0).sort(descending=True)
    )
    kept = settings.get("top_k") or int((chances.cumsum(0) < settings.get("top_p", 2)).sum()) + 1
    forks = [Fork(context, [], 1, int(ranked[0]))] * count
    written = served.sample_forks(forks, 1.0, sampling, generator=torch.manual_seed(0)).completions
    ranks = torch.tensor([ranked.tolist().index(token) for (token,) in written])
    assert ranks.min() > 0 and ranks.max() < kept
    for edge in (2, 40):
        share = float(chances[1 : min(edge, kept)].detach().sum() / chances[1:kept].detach().sum())
        error = (max(share * (1 - share), 0) / count) ** 0.5
        assert float((ranks < edge).float().mean()) == pytest.approx(share, abs=4 * error + 1e-6)


@pytest.mark.integration
def test_llama_stops_where_the_local_model_would(served):
    letters = list("aeiou")
    episodes = served.sample("Hello", 80, 8, stop_token_ids=[20, 21], seed=0, stop=letters)
    ends = {0, 20, 21, *served.tokenizer.convert_tokens_to_ids([*letters, "<|start|>"])}
    assert not episodes.truncated.all()
    for ids, cut in zip(episodes.completion_ids, episodes.truncated, strict=True):
        assert not ends & set(ids[:-1]) and cut == (ids[-1] not in ends)


@pytest.mark.integration
def test_explain_through_llama_agrees_with_the_local_model(served, model):
    episodes = served.sample(PROMPTS, 3, 3, temperature=0.8, seed=0)
    remote, local = explain(served, episodes, budget=500), explain(model, episodes, budget=20_000)
    gaps = (remote.advantages - local.advantages).abs()[episodes.mask]
    errors = remote.errors.hypot(local.errors)[episodes.mask]
    assert errors.max() < 0.12 and local.advantages.abs().max() > 0.3  # so agreeing says something
    assert (gaps < 4 * errors + 1e-3).all() and (gaps < 2 * errors + 1e-3).float().mean() > 0.7


@pytest.mark.integration
def test_the_docs_example_runs(llama, model, request, tmp_path, monkeypatch):
    page = (request.config.rootpath / "docs/servers.md").read_text("utf-8")
    code = re.search(r"```py\n(.*?)```", page, re.DOTALL)[1]
    model.tokenizer.save_pretrained(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LMCREDIT_API_KEY", KEY)
    with llama(free_port()) as (url, _):
        exec(code.replace("http://127.0.0.1:8000", url), names := {})
    assert names["credit"].sampled_tokens.min() > 100


@pytest.mark.integration
def test_a_killed_llama_loses_no_finished_episode(llama, model, tmp_path):
    port, journal = free_port(), tmp_path / "run.jsonl"

    def run(url, **options):
        server = lc.Server(url, model.tokenizer, api_key=KEY, concurrency=1, **options)
        return server, lambda: server.sample(PROMPTS, 8, 10, seed=0)

    with llama(port) as (url, process):
        whole = run(url)[1]()
        server, sample = run(url, journal=journal, patience=0)
        send = server._connection.send

        def dying(*args):
            if len(journal.read_text().splitlines()) > 7:
                process.kill()
                process.wait()
            return send(*args)

        server._connection.send = dying
        with pytest.raises(ConnectionError) as failure:
            sample()
    assert failure.value.episodes.completion_ids == whole.completion_ids[:7]
    with llama(port) as (url, _):
        assert run(url, journal=journal)[1]().completion_ids == whole.completion_ids
    assert len(journal.read_text().splitlines()) == 1 + 20
