from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"
LAST_OUTPUTS = {"tour": "True", "hang": "([(2,)], True)", "experiments": "(17, 1, (None, 'Simple'))"}


@pytest.mark.ray
@pytest.mark.parametrize("name", sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb")))
def test_the_notebook_runs_and_shows_tables(name, cluster, tmp_path, monkeypatch):
    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=240, resources={"metadata": {"path": NOTEBOOKS}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert shown[-1]["text/plain"] == LAST_OUTPUTS[name]
    assert any("<table" in data.get("text/html", "") for data in shown)
    # The experiments print a line for each round instead of a bar.
    assert any("<progress" in data.get("text/html", "") for data in shown) == (name != "experiments")
    assert any("image/png" in data for data in shown) == (name == "tour")
