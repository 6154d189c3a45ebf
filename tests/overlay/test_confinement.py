"""The trampoline is invisible, and the mirror copes with the mounts that it finds."""

import os
import shlex
import socket
import subprocess

import pytest

KERNEL = pytest.mark.parametrize("tier", ["mounts", "user-mounts", "landlock"])
MOUNTS = pytest.mark.parametrize("tier", ["mounts", "user-mounts"])
WRITE_AND_READ = """
    import os
    os.system("cd . && echo new >> notes.txt && echo new > data/b.csv && rm -r checkpoints/old && cat notes.txt data/*")
    print(os.environ["CROSSTRAIN_OVERLAY_TIER"])
"""


def prepare_mounts(world, before: str, after: str = "true") -> None:
    """Run the supervisor between two shell commands, in a mount namespace of the test's own."""
    if os.geteuid() != 0:
        pytest.skip("only root can lay out mounts")
    world.wrapper = ["unshare", "-m", "sh", "-ec", f'{before}; "$@"; {after}', "sh"]


@KERNEL
def test_program_keeps_the_process_and_its_signals(world):
    outcome = world.start("sh", "-c", "echo $$; grep SigIgn /proc/$$/status; ls /proc/$$/fd; exit 7")
    plain = subprocess.run(["grep", "SigIgn", "/proc/self/status"], capture_output=True, text=True).stdout
    pid, _, ignored, *descriptors = outcome.output.split()
    assert (int(pid), descriptors, outcome.status) == (outcome.pid, ["0", "1", "2"], 7)
    # The C library's `posix_spawn` sets the signals above 31 as it likes.
    assert int(ignored, 16) % 2**31 == int(plain.split()[1], 16) % 2**31


@KERNEL
def test_missing_command(world):
    outcome = world.start("./absent")
    assert (outcome.status, outcome.errors) == (127, "crosstrain: cannot start ./absent: No such file or directory\n")


@KERNEL
def test_listening_socket_stays_reachable(world):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(world.project / "socket"))
        server.listen()
        world.rehearse("import socket; s = socket.socket(socket.AF_UNIX); s.connect('socket'); s.send(b'hello')")
        server.setblocking(False)
        with server.accept()[0] as connection:
            assert connection.recv(5) == b"hello"


@MOUNTS
def test_project_with_a_mount_in_it(world):
    prepare_mounts(world, "mount -t tmpfs tmpfs data", 'test -z "$(ls data)"')
    assert world.rehearse(WRITE_AND_READ).output == "old notes\nnew\nnew\nmounts\n"


@MOUNTS
def test_file_that_is_a_mount(world):
    prepare_mounts(world, "mount --bind ../elsewhere/results.txt notes.txt")
    assert world.rehearse(WRITE_AND_READ).output == "results\nnew\nx\n1\nnew\nmounts\n"


@MOUNTS
def test_no_mount_leaks_out(world):
    seen = shlex.quote(str(world.root / "mounts"))
    prepare_mounts(world, f"mount --make-rshared /; cat /proc/mounts > {seen}", f"cat /proc/mounts | cmp - {seen}")
    assert world.rehearse(WRITE_AND_READ).output.endswith("mounts\n")


@MOUNTS
def test_scratch_folder_on_overlayfs(world):
    prepare_mounts(
        world,
        "(cd ../..; mkdir -m 777 l u w; mount -t overlay o -o lowerdir=l,upperdir=u,workdir=w scratch)",
        'test -z "$(ls ../../scratch)"',
    )
    assert world.rehearse(WRITE_AND_READ).output.endswith("new\nmounts\n")


@pytest.mark.parametrize("tier", ["user-mounts"])
def test_removing_a_folder_beside_a_mount_is_inconclusive(world):
    prepare_mounts(world, "mount -t tmpfs tmpfs data")
    outcome = world.rehearse("import shutil; shutil.rmtree('checkpoints')")
    assert "overlay mounts may have refused a write (OSError: [Errno 16]" in outcome.said("inconclusive")


@pytest.mark.parametrize("tier", ["user-mounts"])
def test_project_of_another_group_gets_the_path_overlay(world):
    prepare_mounts(world, "chgrp -R 0 .")
    program = "import os; open('notes.txt', 'a').write('new'); print(os.getenv('CROSSTRAIN_OVERLAY_TIER', 'landlock'))"
    assert world.rehearse(program).output == "landlock\n"
