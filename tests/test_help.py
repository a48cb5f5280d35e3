"""Every public name has true help, whose examples run, and the pages that are made from it are current."""

import doctest

import list_operations
import numpy as np
import pytest
import write_method_stubs
import write_reference
from public_names import items_of, public_entries, sections_of

import spmd
from spmd.collectives.entry import OPERATIONS

ENTRIES = public_entries()


def for_each(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.name)


def examples_of(entry):
    return doctest.DocTestParser().get_examples(entry.doc)


def test_the_walk_finds_every_kind_of_name():
    names = {entry.name for entry in ENTRIES}
    assert {"spmd.zeros", "spmd.random.normal_at", "spmd.rules.catalog.transpose", "nansum", "kernel.sum"} <= names
    assert {"Generator.normal", "Generator.state", "ShardedArray.sum", "ShardedArray.T", "Layout.from_blocks"} <= names
    assert {entry.spec for entry in ENTRIES} >= set(OPERATIONS)


@for_each(ENTRIES)
def test_it_has_a_docstring_that_fits_it(entry):
    sections = sections_of(entry.doc)
    assert sections[""], "it needs a summary"
    if entry.parameters is not None:
        items = items_of(sections.get("Parameters", ""))
        named = [name.lstrip("*") for names, _ in items for name in names]
        assert sorted(named) == sorted(each.name for each in entry.parameters)
        assert all(description for _, description in items), "each parameter needs a description"
    if entry.is_function:
        assert ">>> " in sections.get("Examples", ""), "it needs an example"


@for_each([each for each in ENTRIES if each.is_in_a_namespace and not each.is_property])
def test_it_knows_its_name(entry):
    assert entry.value.__name__ == entry.name.rpartition(".")[2]


@for_each([each for each in ENTRIES if each.owner is spmd.random.Generator and each.is_function])
def test_a_draw_hides_no_parameters(entry):
    assert all(each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in entry.parameters)


def is_for_the_cpu(example):
    """On a GPU such a statement runs, but its output is not compared: the output or a comment names the CPU."""
    return "cpu" in example.want.lower() or "cpu" in example.source.partition("#")[2].lower()


@for_each(list({each.doc: each for each in ENTRIES if examples_of(each)}.values()))
def test_its_examples_show_what_they_print(entry, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    examples = examples_of(entry)
    if any("h5py" in example.source for example in examples):
        pytest.importorskip("h5py")
    if request.config.getoption("--device") == "cuda":
        for example in filter(is_for_the_cpu, examples):
            example.want, example.options[doctest.ELLIPSIS] = "...", True
    test, report = doctest.DocTest(examples, {"np": np, "spmd": spmd}, entry.name, None, None, None), []
    if doctest.DocTestRunner(verbose=False).run(test, out=report.append).failed:
        pytest.fail("".join(report), pytrace=False)


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (write_method_stubs.STUB, write_method_stubs.stub),
        (list_operations.PAGE, list_operations.page),
        (write_reference.PAGE, write_reference.page),
    ],
    ids=["stub", "operations", "reference"],
)
def test_a_generated_file_is_current(path, text):
    if path.read_text() != text():
        pytest.fail(f"{path.name} is out of date: run `make docs`", pytrace=False)
