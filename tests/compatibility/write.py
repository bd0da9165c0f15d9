"""Write the fixtures of a release: `python -m tests.compatibility.write CHECKOUT FOLDER`.

Run it with CHECKOUT/src as PYTHONPATH, so that the release itself does the writing. The folder
`v1` is from commit 68e605b on Python 3.11, and its `lambda-3.14.pickle` is the archive's
`lambda.pickle` from that commit on Python 3.14. A fixture that no longer loads is a fault in the
package.
"""

import io
import json
import pickle
import re
import sys
import zipfile
from pathlib import Path

import cloudpickle
import torch

import ogive
from tests.compatibility import subjects
from tests.compatibility.observe import observe, train


def as_lists(arrays):
    return {name: array.astype(float).round(7).tolist() for name, array in arrays.items()}


def write_pickles(archive):
    records = {}
    for name, (subject, shape) in subjects.pickled().items():
        # Flax's own layers hold local functions, which only cloudpickle can store.
        dumps = cloudpickle.dumps if name.startswith(("nnx", "linen")) else pickle.dumps
        archive.writestr(f"{name}.pickle", dumps(subject))
        records[name] = {"shape": shape, "results": as_lists(observe(subject, shape))}
    return records


def write_checkpoints(archive):
    records = {}
    for name, model in subjects.trainable().items():
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        train(model, optimizer, 3)
        file = io.BytesIO()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
        archive.writestr(f"{name}.pt", file.getvalue())
        train(model, optimizer, 2)
        records[name] = as_lists({key: value.numpy() for key, value in model.state_dict().items()})
    return records


def write_examples(checkout, folder):
    folder.mkdir()
    for page in [checkout / "README.md", *checkout.glob("docs/*.md")]:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
        if public := [block for block in blocks if "._family" not in block]:
            (folder / f"{page.stem}.txt").write_text("\n".join(public), "utf-8")


def main(checkout, folder):
    assert Path(ogive.__file__).is_relative_to(checkout.resolve()), "set PYTHONPATH to its src"
    folder.mkdir()
    with zipfile.ZipFile(folder / "objects.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        records = {"pickles": write_pickles(archive), "checkpoints": write_checkpoints(archive)}
        archive.writestr("records.json", json.dumps({"python": sys.version_info[:2], **records}))
    write_examples(checkout, folder / "examples")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
