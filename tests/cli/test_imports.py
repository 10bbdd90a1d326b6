import gc
import subprocess
import sys

from longstraw.cli.imports import permanent_imports

PROGRAM = """
import gc
from longstraw.cli.imports import permanent_imports
with permanent_imports():
    import decimal
    assert not gc.isenabled()
assert gc.isenabled() and gc.get_freeze_count()
"""


def test_a_new_process_freezes_its_imports_and_then_collects_again():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)


def test_a_process_that_has_torch_already_is_left_alone():
    with permanent_imports():
        made_inside = []
        assert gc.isenabled()
    assert any(tracked is made_inside for tracked in gc.get_objects())
