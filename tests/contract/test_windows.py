"""Windows, simulated: it has no `resource`, no `fcntl` and no compiled library."""

import pytest
from support import BACKEND, run_python

pytestmark = pytest.mark.skipif(BACKEND != "tensorflow", reason="once is enough")

SCRIPT = """
    import importlib, os, pathlib, sys
    from types import SimpleNamespace as Record
    import keras, numpy as np, psutil, pytest
    import keras_fastnorm as fastnorm
    from keras_fastnorm import cgroups
    from keras_fastnorm.native import library
    from keras_fastnorm.tools.batch_size import memory
    sys.path.append(sys.argv[1])
    from resnet50 import folder, messages

    held = set()
    def locking(descriptor, mode, size):
        if (file := os.fstat(descriptor).st_ino) in held:
            raise PermissionError
        held.add(file)

    own = psutil.Process.memory_info
    psutil.Process.memory_info = lambda p: Record(rss=own(p).rss, peak_wset=own(p).rss)
    sys.modules.update(resource=None, fcntl=None)
    cgroups.PROC = pathlib.Path("nowhere")
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.train_on_batch(x := np.ones((2, 2)), y := np.ones(2))
    sys.platform, sys.modules["msvcrt"] = "win32", Record(locking=locking, LK_NBLCK=2)

    assert memory.peak_mb() > 100
    assert fastnorm.find_batch_size(model, x, y, max_batch_size=2) == 2
    with folder.claimed(pathlib.Path(sys.argv[2])) as path:
        with folder.replacing(path / "file") as draft:
            draft.write_text("whole")
        with pytest.raises(messages.RunError, match="in use"), folder.claimed(path):
            pass
    print(importlib.reload(library).REMEDY)
"""


def test_the_tools_and_the_trainers_folder_work_and_the_advice_is_true(tmp_path, pytestconfig):
    advice = run_python(SCRIPT, str(pytestconfig.rootpath / "examples"), str(tmp_path))
    assert "WSL" in advice and "compiler" not in advice
    assert (tmp_path / "file").read_text() == "whole"
