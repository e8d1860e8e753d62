"""Each script pauses a thread at a chosen point in the codec, and forks while it is paused."""

import os

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")]

PRELUDE = """
    import os, signal, sys, threading

    parent, paused, resumed = os.getpid(), threading.Event(), threading.Event()

    def pause():
        if os.getpid() == parent:
            paused.set()
            resumed.wait(60)

    def resume_if_awaited(frame, event, called):
        if event == "c_call" and called.__name__ in ("sleep", "acquire"):
            if frame.f_globals["__name__"] == "vqspeech.utils.fork_safety":
                if called.__name__ == "sleep" or called.__self__ is awaited_lock:
                    resumed.set()

    def fork_during(work, check):
        thread = threading.Thread(target=work)
        thread.start()
        assert paused.wait(60), "the thread never paused"
        sys.setprofile(resume_if_awaited)
        child = os.fork()
        sys.setprofile(None)
        if not child:
            signal.alarm(30)
            # Stay on this thread: a new one could reuse the paused thread's ID, and own its locks.
            print("child", check(), flush=True)
            os._exit(0)
        resumed.set()
        thread.join(60)
        assert os.waitpid(child, 0)[1] == 0, "the child hung"
        thread = threading.Thread(target=lambda: print("parent", check()))
        thread.start()
        thread.join(60)

    awaited_lock = None
"""
# The module logs, as real imports may, because `logging` acquires its own lock around a fork.
SLOW_MODULE = "import __main__, logging; __main__.pause(); logging.getLogger('slow'); VALUE = 11"


def assert_parent_and_child_succeed(package, script):
    assert package.run_scripts(PRELUDE, script).splitlines() == ["child 11", "parent 11"]


def test_fork_during_kernel_loading(package):
    script = """
        from vqspeech.kernels import loader
        from vqspeech.tiny import advance

        build_objects, awaited_lock = loader.build_objects, loader.LOADER_LOCK
        loader.build_objects = lambda *arguments: pause() or build_objects(*arguments)
        fork_during(lambda: advance(0), lambda: advance(10))
    """
    assert_parent_and_child_succeed(package, script)


def test_fork_during_llvm_call(package):
    script = """
        from llvmlite.binding import ffi, get_process_triple
        from vqspeech.tiny import advance

        ffi.register_lock_callback(pause, lambda: None)
        awaited_lock = ffi.lib._lock._lock
        fork_during(get_process_triple, lambda: advance(10))
    """
    assert_parent_and_child_succeed(package, script)


@pytest.mark.parametrize("slow", ["vqspeech.slow", "library"])
def test_fork_during_import_of_or_by_package(package, slow):
    package.write_module("slow.py", SLOW_MODULE)
    package.write_module("../library.py", SLOW_MODULE)
    package.write_module("lazy.py", f"def get_value(): from {slow} import VALUE; return VALUE")
    work = "get_value" if slow == "library" else "lambda: __import__('vqspeech.slow')"
    assert_parent_and_child_succeed(
        package, f"from vqspeech.lazy import get_value; fork_during({work}, get_value)"
    )


def test_fork_does_not_wait_for_unrelated_import(package):
    package.write_module("../program.py", "from vqspeech.busy import run_job; run_job()")
    package.write_module("busy.py", "import __main__\ndef run_job(): __main__.pause()")
    script = """
        import vqspeech
        def check_no_wait(): return 11 if os.getpid() == parent or not resumed.is_set() else 0
        fork_during(lambda: __import__("program"), check_no_wait)
    """
    assert_parent_and_child_succeed(package, script)


def test_fork_proceeds_after_lock_timeout(package):
    package.write_module("slow.py", SLOW_MODULE)
    script = """
        from vqspeech.utils import fork_safety
        fork_safety._FORK_LOCK_TIMEOUT_SECONDS, resume_if_awaited = 0.05, None
        fork_during(lambda: __import__("vqspeech.slow"), lambda: 11)
    """
    assert_parent_and_child_succeed(package, script)


def test_fork_during_cached_property(package):
    script = """
        from vqspeech.utils.fork_safety import cached_property

        class Model:
            @cached_property
            def table(self):
                pause()
                return 11

        model = Model()
        fork_during(lambda: model.table, lambda: model.table)
    """
    assert_parent_and_child_succeed(package, script)


def test_fork_during_soundfile_open(package):
    script = """
        import io, soundfile, vqspeech

        class SlowFile(io.BytesIO):
            def readinto(self, buffer):
                pause()
                return super().readinto(buffer)

        soundfile.write(file := io.BytesIO(), [0.0] * 11, 8000, format="WAV")
        def count_frames(): return soundfile.info(SlowFile(file.getvalue())).frames
        fork_during(count_frames, count_frames)
    """
    assert_parent_and_child_succeed(package, script)


def test_child_threads_can_import_and_compile(package):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from vqspeech.tiny import advance

        def run_on_thread():
            return ThreadPoolExecutor().submit(lambda: __import__("wave") and advance(10)).result()
        fork_during(pause, run_on_thread)
    """
    assert_parent_and_child_succeed(package, script)
