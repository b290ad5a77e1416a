import math
import os
import resource
import sys
from collections import Counter

import pytest
import torch

from peers import check, results
from peers.__main__ import main
from peers.cells import KINDS, Inputs, parse_cell, standard_cells
from peers.implementations import IMPLEMENTATIONS, pytorch
from peers.job import Implementation, Job
from peers.measure import Measurement, measure
from peers.summary import summarise
from peers.timing import Timing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ.setdefault("ROWFUSE_SIM", "0" if DEVICE == "cuda" else "1")
SMALL_CELLS = ",".join(f"{kind}:16x64" for kind in KINDS)


@pytest.fixture(autouse=True)
def keep_the_stream():
    torch.manual_seed(0)
    yield
    if DEVICE == "cuda":
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.default_stream())


def test_the_standard_cells():
    suites = Counter(cell.suite for cell in set(standard_cells()))
    assert suites == Counter(training=22, widths=11, schedules=4, layernorm=1, llama=2, decode=3)
    assert parse_cell("bwd:8192 X 4096").useful_bytes == 6 * 8192 * 4096 + 4 * 4096 + 4 * 8192


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", [math.nan, 100.0])
def test_a_fault_in_any_output_is_found(kind, fault, monkeypatch):
    monkeypatch.setattr(check, "BLOCK_ELEMENTS", 5 * 64)
    monkeypatch.setattr(pytorch, "_compile", lambda function, mode: function)
    cell = parse_cell(f"{kind}:16x64")
    inputs = Inputs(cell, DEVICE)
    job = IMPLEMENTATIONS["compile"].prepare(cell, inputs)
    outputs = job.run()
    check.check(cell, inputs, job, outputs)
    for name in outputs.keys() - {"rstd"}:
        spoiled = outputs[name].to(torch.float32, copy=True)
        spoiled.view(-1)[-1] = fault
        with pytest.raises(check.WrongResult, match=name):
            check.check(cell, inputs, job, outputs | {name: spoiled})


def test_a_wrong_result_gets_a_note_and_no_time():
    cell = parse_cell("fwd:4x8")
    identity = Implementation("identity", KINDS, lambda cell, inputs: Job(lambda: {"y": inputs.x}))
    found = measure(identity, cell, [Inputs(cell, DEVICE)], timed=True)
    assert (found.wrong, found.timing) == (True, None)
    assert found.note.startswith("WrongResult: y is off")


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_job_that_escapes_the_graph_gets_no_time():
    cell, other = parse_cell("ln_fwd:4x8"), torch.cuda.Stream()
    torch.cuda.set_stream(torch.cuda.Stream())
    inputs = Inputs(cell, DEVICE)
    right = torch.nn.functional.layer_norm(inputs.x, (8,), eps=cell.eps)
    y = right.clone()
    torch.cuda.synchronize()

    def run():
        with torch.cuda.stream(other):
            return {"y": y.copy_(right)}

    found = measure(Implementation("", KINDS, lambda *_: Job(run)), cell, [inputs], timed=True)
    assert (found.wrong, found.timing) == (True, None)


def test_a_run_with_a_missing_peer(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "quack.cross_entropy", None)
    peers = "--peers=rowfuse,rowfuse-onepass,torch,quack"
    assert main([f"--cells={SMALL_CELLS}", peers, "--check-only", f"--out={tmp_path}"]) == 0
    files = {path.stem: results.read(path) for path in tmp_path.iterdir()}
    counts = {tag: len(rows) for tag, rows in files.items()}
    assert counts == {"rowfuse": 6, "rowfuse-onepass": 1, "torch": 4, "quack": 4}
    for tag, rows in files.items():
        expected = "ModuleNotFoundError" if tag == "quack" else "checked, not timed"
        assert all(expected in row["note"] and row["ms"] == "nan" for row in rows), rows
    assert " ".join(list(files["torch"][0])[:9]) == "kind tag dtype quant M N ms GBs note"


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_timed_run(tmp_path):
    assert main(["--cells=bwd:4096x4096,ce:512x32000", "--peers=rowfuse", f"--out={tmp_path}"]) == 0
    percents = [float(row["ceiling_percent"]) for row in results.read(tmp_path / "rowfuse.tsv")]
    assert len(percents) == 2
    assert all(percent > 0 for percent in percents)


def test_the_summary_shows_a_loss(tmp_path):
    cell, writer = parse_cell("fp8:8x8"), results.Writer(tmp_path, results.describe_run("cpu"))
    for tag, samples in {"rowfuse": [3, 4, 9], "slow": [8] * 3, "fast": [2] * 3, "x": []}.items():
        found = Measurement('a "note"', Timing.of(samples) if samples else None)
        writer.write(results.make_row(tag, cell, found, ceiling_ms=1.0))
    summary = summarise(row for path in tmp_path.iterdir() for row in results.read(path))
    assert "fp8 bfloat16 8x8 | 1000.00 | 4000.00 | 25.0 | fast 2000.00 | 0.500 |" in summary


def test_a_second_run_and_a_failed_write_leave_the_rows_whole(tmp_path):
    row, path = {"tag": "a", "note": "x" * 100}, tmp_path / "a.tsv"
    first, second = results.Writer(tmp_path, {}), results.Writer(tmp_path, {})
    first.write(row)
    with pytest.raises(OSError, match="another run"):
        second.write(row)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 10, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            first.write(row)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    first.close()
    assert results.read(path) == [row]


@pytest.mark.parametrize(
    "flag", ["--peers=nobody", "--cells=fwd:0x8", "--cells=8x8", "--shapes=3x3", "--kinds=,"]
)
def test_bad_usage_writes_nothing(flag, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        main([flag, "--check-only", f"--out={tmp_path}"])
    assert not list(tmp_path.iterdir())
