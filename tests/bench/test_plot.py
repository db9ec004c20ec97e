import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import workbench as wb


@pytest.fixture
def runs(simulate):
    simulate(lambda trial: (64 / min(trial.n_ubatch, 32) + trial.n_ubatch / 512, 1), noise=0.001)
    return wb.sweep("m", n_ubatch=[8, 32, 128], n_parallel=[1, 4], depth=64, depth_fill="synthetic")


def test_lines_show_the_speeds_the_finding_and_the_fill(runs):
    figure = wb.plot(runs, roof=2000)
    prefill, _ = figure.axes
    wanted = runs[(runs.phase == "prefill") & (runs.n_parallel == 4)]
    assert prefill.lines[1].get_xydata().tolist() == wanted[["n_ubatch", "tokens_per_second"]].to_numpy().tolist()
    assert list(prefill.get_xticks()) == [8, 32, 128] and prefill.get_ylabel() == "tokens/s"
    assert "n_ubatch=32" in prefill.get_title("left") and "depth fill: synthetic" in figure.get_supxlabel()
    assert [text.get_text() for text in prefill.get_legend().texts] == ["n_parallel=1", "n_parallel=4", "the roof"]


def test_a_heat_map_and_the_speed_of_each_user(runs):
    decode, axes = runs[runs.phase == "decode"], Figure().add_subplot()
    wb.plot(decode, "n_ubatch", rows="n_parallel", ax=axes)
    assert axes.images[0].get_array().round().tolist() == [[32] * 3, [128] * 3]
    assert wb.plot(decode, "n_parallel", "per_user").axes[0].lines[0].get_ydata() == pytest.approx([32, 32], rel=0.01)


def test_of_many_lines_the_best_are_drawn():
    rows = [f"| {n} | {t} | pp8 | {(n * 7) % 30 + t}.00 |" for n in range(1, 31) for t in (1, 2)]
    [axes] = wb.plot("\n".join(["| n_ubatch | threads | test | t/s |", *rows]), x="n_threads").axes
    assert [line.get_ydata().tolist() for line in axes.lines[:-1]] == [[n, n + 1] for n in range(30, 16, -1)]
    assert "of 30 lines" in axes.get_title("left").replace("\n", " ")


def test_a_models_name_is_not_taken_for_a_formula():
    figure = wb.plot("| model | test | t/s |\n| $\\oops{$ | pp8 | 2.00 |\n| _b | pp8 | 3.00 |")
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert [text.get_text() for text in figure.axes[0].get_yticklabels()] == ["$\\oops{$", "_b"]


@pytest.mark.parametrize("asked", [{"x": "colour"}, {"y": "model"}, {"kind": "pie"}, {"ax": Figure().add_subplot()}])
def test_what_cannot_be_drawn_is_refused(runs, asked):
    with pytest.raises(wb.InputError):
        wb.plot(runs, **asked)


@pytest.mark.parametrize("kind", ["line", "bar"])
def test_figure_has_no_directories(kind):
    paths = ["/mnt/c/Users/Bob Smith/old/m.gguf", "/mnt/c/Users/Bob Smith/new/m.gguf"]
    runs = pd.DataFrame({"phase": "decode", "depth": [0, 0, 8, 8], "model_filename": paths * 2})
    figure = wb.plot(runs.assign(tokens_per_second=[4, 3, 2, 1], engine="llama.cpp (/home/bob/bin)"), kind=kind)
    text = "".join("".join(item.get_text() for item in figure.findobj(Text)).split())
    assert "bob" not in text.lower()
    assert all(name in text for name in ("m.gguf#1", "m.gguf#2", "llama.cpp(bin)"))
