"""Rewritten code behaves as Python's own does."""

import pytest

TRAIN = "def train():\n    for i in range(1000):\n        step()\n        globals()['n'] += 1\n    return n\nn = 0\n"

SAME = {
    "namespace": """
        import inspect, pickle, sys
        def f():
            for i in range(2):
                while print(i): pass
            return sorted(locals())
        print(list(globals()), f(), __file__, sys.argv, sys.path[0], __loader__.path, __spec__, __cached__)
        print(inspect.getsource(f), pickle.loads(pickle.dumps(f)) is f)
    """,
    "control flow": """
        class Table:
            n = 0
            while n < 5:
                n += 1
                if n % 2 == 0: continue
                for i in range(n):
                    if i == 2: break
                else: print("for-else", n)
            else: print("while-else")
        while print("once") or True:
            while print("never"): pass
            else: break
        else: print("wrong")
        if "%d" % 3 == "3" and 7.5 % 2: print("other types")
    """,
    "status": "import sys\nsys.exit(7)",
    "message": "raise SystemExit('no data')",
    "syntax error": "for i in range(3):\n    print(i\n",
    "late syntax error": "for i in range(3):\n    print(i)\nreturn",
    "threads and atexit": """
        import atexit, threading
        atexit.register(print, "last")
        threading.Timer(0.1, print, ["thread"]).start()
    """,
}


@pytest.mark.parametrize("name", SAME)
def test_a_script_runs_as_under_python(rehearse, name):
    plain, ours = rehearse(SAME[name], plain=True), rehearse(SAME[name])
    assert (ours.status, ours.stdout, ours.stderr) == (plain.status, plain.stdout, plain.stderr)


@pytest.mark.parametrize(
    "source",
    [
        "for i in range(3):\n    if print(i) or 5 % i == 1:\n        pass",
        "n = 1\nwhile  len(n):\n    print()",
        "for i in range(3):\n    print(i)\n    raise KeyboardInterrupt",
    ],
)
def test_a_failure_keeps_its_status_and_its_place(rehearse, source):
    plain, ours = rehearse(source, plain=True), rehearse(source)
    assert ours.status == plain.status != 0
    lines = [line for line in plain.stderr.splitlines() if line.strip(" ^~")]
    assert set(lines) <= set(ours.stderr.splitlines())


@pytest.mark.parametrize("command", [("main.py",), ("-m", "main")])
def test_imported_modules_are_cut_and_leave_no_bytecode(rehearse, tmp_path, command):
    outcome = rehearse("import work\nprint(work.train())", files={"work.py": TRAIN}, command=command)
    assert outcome.result == 3
    assert not (tmp_path / "__pycache__").exists()


def test_stale_bytecode_is_not_read(rehearse):
    rehearse("import compileall\ncompileall.compile_file('work.py')", files={"work.py": TRAIN}, plain=True)
    assert rehearse("import work\nprint(work.train())").result == 3


def test_a_spawned_child_is_cut(rehearse):
    spawn = "if __name__ == '__main__':\n    import multiprocessing\n"
    spawn += "    with multiprocessing.get_context('spawn').Pool(1) as pool: print(pool.apply(train))"
    assert rehearse(TRAIN + spawn).result == 3


def test_code_for_a_bytecode_compiler_is_left_alone(rehearse):
    outcome = rehearse("""
        def njit(function):
            print(len(function.__code__.co_names))
        @njit
        def first():
            for i in range(3): pass
            while range(0): pass
        def second():
            for i in range(3): range(i)
        njit(second)
    """)
    assert outcome.stdout.split() == ["1", "1"]
