"""Runs the examples of README.md, docs/*.md and the docstrings, at the sizes of conftest.py."""

import ast
import doctest
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch
from example_inputs import write_inputs
from lightning import Trainer

import medswarm
from medswarm.cli.main import main
from medswarm.cli.parser import parse_arguments
from medswarm.experiment.config.recipes import load_recipe
from medswarm.models.heads.head import MatrixHead

ROOT = Path(__file__).parents[2]
# The shell lines that no test can run, by regular expression. A medswarm command among them is
# still parsed, and its settings are resolved. Every other line must be a medswarm command.
SKIPPED_EXAMPLES = {
    r"^(pip install|make)\b": "installs the package, or runs this test suite",
    r"^ray |--cluster\.address": "needs a Ray cluster",
    r"--cluster\.workers|--train\.devices": "needs several GPUs",
    r"^python benchmarks/|^medswarm benchmark": "is a benchmark",
}
RUN_PATTERN = re.compile(r"""\bRUN\b|\(["']run["']""")  # an example that reads an existing run
# The names that a docstring example may use without an import, besides those of its module.
DOCSTRING_NAMESPACE = {"medswarm": medswarm, "np": np, "pd": pd, "torch": torch, "Trainer": Trainer}
DOCSTRING_NAMESPACE |= {"dataclass": dataclass, "MatrixHead": MatrixHead}


def read_blocks(page):
    """Return the (language, code) of each fenced block, except plain text and doctests."""
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in blocks if language not in ("text", "pycon")]


def find_docstring_examples():
    """Yield (module name, docstring) for each docstring under src/ with an `Example:` section."""
    for path in sorted((ROOT / "src").rglob("*.py")):
        if "Example" not in (source := path.read_text(encoding="utf-8")):
            continue
        module_name = ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                docstring = ast.get_docstring(node) or ""
                if re.search(r"^Examples?:$", docstring, re.MULTILINE):
                    test_id = f"{module_name}.{getattr(node, 'name', '__doc__')}"
                    yield pytest.param(module_name.removesuffix(".__init__"), docstring, id=test_id)


PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def tuned_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tuned")
    write_inputs(directory, "", "labels.csv")
    settings = {"data.path": directory / "labels.csv", "search.trials": 1}
    return medswarm.tune("mnasnet-asco", settings, out=directory / "run").path


@pytest.fixture
def prepare_directory(request, tmp_path, monkeypatch):
    """Return a function that writes the inputs of `code` into the new working directory."""

    def write_files(page, code):
        write_inputs(tmp_path, page, code)
        if match := RUN_PATTERN.search(code):
            shutil.copytree(request.getfixturevalue("tuned_run"), match[0].strip("(\"'"))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MEDSWARM_CACHE", str(tmp_path / "cache"))
    return write_files


def run_shell_block(code):
    for line in code.replace("\\\n", "").splitlines():
        is_excluded = any(re.search(pattern, line) for pattern in SKIPPED_EXAMPLES)
        for command in line.split(" && "):
            program, *arguments = shlex.split(command, comments=True)
            if not is_excluded:
                assert program == "medswarm", f"{line!r} is no medswarm command, nor in NOT_RUN"
                assert main(arguments) == 0, line
            elif program == "medswarm":
                options, settings = parse_arguments(arguments)
                load_recipe(getattr(options, "recipe", "auto"), settings)


def run_page(page, prepare_directory, monkeypatch):
    """Run the blocks of `page` in order, in one directory and one Python namespace."""
    blocks = read_blocks(page)
    prepare_directory(page, "".join(code for _, code in blocks))
    module = ModuleType("example")  # a dataclass looks its module up in sys.modules
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for language, code in blocks:
        if language == "python":
            exec(compile(code, page, "exec"), vars(module))
        elif language == "yaml":
            Path("example.yaml").write_text(code, encoding="utf-8")
            load_recipe("example.yaml")
        else:
            assert language == "sh", f"{page} has a block in the unknown language {language!r}"
            run_shell_block(code)


@pytest.mark.parametrize("page", [p for p in PAGES if read_blocks(p) and "tutorial" not in p])
def test_page_examples_run(page, prepare_directory, monkeypatch, skip_report):
    run_page(page, prepare_directory, monkeypatch)


def test_tutorial_writes_a_report_and_predictions(prepare_directory, monkeypatch, capsys):
    run_page("docs/tutorial.md", prepare_directory, monkeypatch)
    assert re.search(r"runs.first +auto +finished +2/2", capsys.readouterr().out)
    assert Path("runs/first/report.html").is_file()
    assert pd.read_csv("answers.csv")["patient"].tolist() == ["P041", "P042"]


@pytest.mark.parametrize(("module_name", "docstring"), [*find_docstring_examples()])
def test_docstring_example_runs(module_name, docstring, prepare_directory):
    namespace = DOCSTRING_NAMESPACE | vars(import_module(module_name))
    test = doctest.DocTestParser().get_doctest(docstring, namespace, module_name, None, 0)
    assert test.examples, "an Example section needs lines that start with >>>"
    prepare_directory("", "".join(example.source for example in test.examples))
    for example in test.examples:
        example.want = example.want or "..."  # output is compared only where it is shown
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0
