"""The docs' code runs, and what they name and link to exists."""

import inspect
import os
import pkgutil
import re
import runpy
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from models import VOCABULARY, tiny_model
from support import DEVICE, indices, normal
from torch import nn
from torch.distributed.tensor import Shard, parallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import rowfuse

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("crates/*/README.md"))]
FENCE = re.compile(r"^ *```(\w*).*\n((?:.*\n)*?) *```$", re.MULTILINE)
RUN_BY_RUSTDOC = ("", "rust", "no_run")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(language, pages):
    return [
        pytest.param(page, inspect.cleandoc("\n" + code), id=f"{page.stem}-{index}")
        for page in pages
        for index, (found, code) in enumerate(FENCE.findall(page.read_text()))
        if found == language
    ]


def prose(page):
    return FENCE.sub("", page.read_text())


def spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


@cache
def files():
    found = []
    for folder, children, names in os.walk(ROOT):
        children[:] = [
            child
            for child in children
            if child in (".ci", ".cargo") or not re.match(r"\.|target$|shared$|__|.*venv", child)
        ]
        found += [Path(folder, name) for name in names]
    return found


# Python blocks


def language_model():
    def label(_model, arguments, keywords):
        return arguments, {"labels": arguments[0]} | keywords

    model = tiny_model("llama").train()
    model.register_forward_pre_hook(label, with_kwargs=True)
    return model


def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    return dist.device_mesh.init_device_mesh(DEVICE, (1,))


def scaled_mm(left, right, left_scale, right_scale, out_dtype):
    """PyTorch's takes a scale for each row only on a GPU."""
    return ((left.float() * left_scale) @ (right.float() * right_scale)).to(out_dtype)


def each(names, make):
    return dict.fromkeys(names.split(), make)


ROWS, WIDTH, HEAD = 16, 4096, 16
# What a block may use without defining it. Each is made afresh for a block that names it.
NAMES = {
    "model": language_model,
    "mesh": mesh,
    "n": lambda: WIDTH,
    **each("tokens batch", lambda: indices(VOCABULARY, 2, 8)),
    **each("x z hidden both", lambda: normal(1, ROWS, WIDTH)),
    "weight": lambda: normal(WIDTH),
    "conditioning": lambda: normal(1, 2 * WIDTH),
    "logits": lambda: normal(1, ROWS, VOCABULARY),
    "target": lambda: indices(VOCABULARY, 1, ROWS),
    **each("gate_proj up_proj gate_up_proj", lambda: nn.Linear(WIDTH, 16, device=DEVICE)),
    **each("q k", lambda: normal(1, 2, ROWS, HEAD)),
    **each("cos sin", lambda: normal(1, ROWS, HEAD)),
    **each("q_norm k_norm", lambda: nn.RMSNorm(HEAD, device=DEVICE)),
    "MyNorm": lambda: type("MyNorm", (nn.Module,), {"forward": lambda _self, x: x}),
}
NAMES_ON_PAGE = {
    "pytorch.md": {
        "logits": lambda: normal(ROWS, VOCABULARY),
        "target": lambda: indices(VOCABULARY, ROWS),
    },
    "head.md": {"weight": lambda: normal(VOCABULARY, WIDTH)},
    "fp8.md": {
        "x": lambda: normal(ROWS, WIDTH),
        "w": lambda: normal(16, WIDTH).to(torch.float8_e4m3fn),
        "w_scale_inv": lambda: torch.ones(16, 1, device=DEVICE),
    },
}
IMPORTED = {"rowfuse": rowfuse, "torch": torch, "Shard": Shard} | {
    name: getattr(parallel, name) for name in parallel.__all__
}
# Its recipes have a test of their own.
RUN_HERE = [page for page in MANUAL if page.name != "fine-tuning.md"]


@pytest.mark.parametrize(("page", "code"), blocks("python", RUN_HERE))
def test_a_python_block_runs(page, code, tmp_path, monkeypatch):
    monkeypatch.setenv("ROWFUSE_TUNE_CACHE", str(tmp_path / "plans.json"))
    if DEVICE == "cpu":
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    # A line of dots stands for more of the same.
    code = re.sub(r"(?m)^ +\.\.\.$", "", code).replace('"cuda"', f'"{DEVICE}"')
    makers = NAMES | NAMES_ON_PAGE.get(page.name, {})
    try:
        names = {name: make() for name, make in makers.items() if re.search(rf"\b{name}\b", code)}
        # This undoes a block's own `autotune`.
        with rowfuse.autotune(False):
            exec(code, IMPORTED | names)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


# Rust blocks


def bare(code):
    return re.sub(r"//.*|\s", "", code)


@cache
def rust():
    """The code of each file that CI compiles, doctests included, without comments."""
    found = {}
    for path in files():
        if path.suffix == ".rs":
            text = path.read_text()
            comments = "\n".join(re.findall(r"(?m)^ *//[/!](.*)", text))
            if 'include_str!("README.md")' in text:
                comments += "\n" + path.with_name("README.md").read_text()
            doctests = [code for kind, code in FENCE.findall(comments) if kind in RUN_BY_RUSTDOC]
            found[path] = re.sub(r"//.*", "", "\n".join([text, *doctests]))
    return found


@cache
def all_rust():
    return "\n".join(map(bare, rust().values()))


@pytest.mark.parametrize(("page", "code"), blocks("rust", MANUAL))
def test_a_rust_block_is_an_excerpt_of_compiled_code(page, code):
    is_excerpt = bare(code) in all_rust()
    assert is_excerpt, f"no source file or doctest has this, comments and spacing aside:\n{code}"


# Names, paths and links


@cache
def has_rust_item(scope, item):
    """Compiled code uses the pair, or a module, crate or type of that name declares the item."""
    module = scope.removeprefix("rowfuse_") if scope != "rowfuse" else "host"
    owns = re.compile(rf"\b(struct|enum|trait|mod|impl(<.*>)?|for) {scope}\b")
    keyword = "fn|struct|enum|trait|mod|type|const|static|macro_rules!"
    declares = re.compile(rf"\b({keyword}) {item}\b|pub use [^;]*\b{item}\b|(?m:^ +{item}[,(])")
    uses = re.compile(rf"\b{scope}::{item}\b")
    for path, code in rust().items():
        if item in code:
            is_scope = module in path.relative_to(ROOT).with_suffix("").parts or owns.search(code)
            if uses.search(code) or (is_scope and declares.search(code)):
                return True
    return False


@every_page
def test_rust_paths_exist(page):
    paths = [path for span in spans(page) for path in re.findall(r"\w+(?:::\w+)+", span)]
    pairs = [pair for path in paths for pair in re.findall(r"(?=\b(\w+)::(\w+))", path)]
    assert not ["::".join(pair) for pair in pairs if not has_rust_item(*pair)]


def python_object(name):
    try:
        return pkgutil.resolve_name(name if name.startswith("rowfuse.") else f"rowfuse.{name}")
    except (AttributeError, ImportError):
        return None


@every_page
def test_python_names_exist(page):
    dotted = re.compile(r"(?<![\w./])(?:rowfuse|_[a-z]\w*)(?:\.\w+)+")
    names = [name for span in spans(page) for name in dotted.findall(span)]
    assert not [name for name in names if not is_path(name) and python_object(name) is None]


@every_page
def test_calls_have_real_keywords(page):
    wrong = []
    for span in spans(page):
        call = re.fullmatch(r"(?:rowfuse\.)?(\w+)\((.*)\)", span, re.DOTALL)
        if call and call[1] in rowfuse.__all__:
            known = inspect.signature(getattr(rowfuse, call[1])).parameters
            if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in known.values()):
                keywords = re.findall(r"(\w+)=", re.sub(r"\(.*?\)", "", call[2]))
                wrong += [f"{call[1]}: {word}" for word in keywords if word not in known]
    assert not wrong


def is_path(word):
    """A source file's name, or a path that starts in one of the repository's folders."""
    if not re.fullmatch(r"[\w.][\w./-]*", word):
        return False
    first, slash, _ = word.partition("/")
    return word.endswith((".rs", ".py", ".sh", ".md")) or bool(slash and (ROOT / first).is_dir())


@every_page
def test_files_exist(page):
    commands = [code for kind, code in FENCE.findall(page.read_text()) if kind == "sh"]
    words = {word for text in spans(page) + commands for word in text.split() if is_path(word)}
    listing = "".join(f"/{path.relative_to(ROOT)}/\n" for path in files())
    # NAME stands for any operation.
    patterns = {word: re.escape(word.strip("/")).replace("NAME", r"\w+") for word in words}
    assert not [word for word, each in patterns.items() if not re.search(f"/{each}/", listing)]


@every_page
def test_files_declare_what_is_said_to_be_in_them(page):
    missing = []
    for name, file in re.findall(r"`(\w+)`,? (?:of|in|from)\s`([\w/]+\.(?:rs|py))`", prose(page)):
        declares = re.compile(rf"\b(def|class|fn|struct|enum|trait|const) {name}\b|\n{name}\b")
        if not any(declares.search(path.read_text()) for path in files() if path.match(file)):
            missing.append((name, file))
    assert not missing


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]+`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_tables_agree_with_their_data(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["figures.py", "--check"])
    runpy.run_path(str(ROOT / "scripts" / "figures.py"), run_name="__main__")
