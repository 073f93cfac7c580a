"""A PostgreSQL server for one case."""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any

from rig.process import Process, clean_environment, reserve_port
from rules import Breach, Rule
from waiting import NOTICE_SECONDS, until

SETTINGS = """
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
dynamic_shared_memory_type = mmap
shared_buffers = 8MB
fsync = off
include_if_exists = 'fault.conf'
"""
FULL = "No space left on device"


def tool(name: str) -> str:
    """Debian keeps the server's programs off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    return shutil.which(name) or (str(debian[-1]) if debian else name)


def owner() -> dict[str, Any]:
    """The options of `subprocess` for the server's user. PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid}


def make_cluster(folder: Path) -> None:
    folder.mkdir()
    if owner():
        shutil.chown(folder, **owner())
    flags = ["--no-sync", "--auth=trust", "--username=sweep", "--no-locale", "--wal-segsize=1"]
    subprocess.run(
        [tool("initdb"), *flags, "--encoding=UTF8", folder],
        cwd=folder,
        env=clean_environment(),
        stdout=subprocess.DEVNULL,
        check=True,
        **owner(),
    )
    with (folder / "postgresql.conf").open("a") as settings:
        settings.write(SETTINGS)


def url_at(port: int) -> str:
    return f"postgres://sweep@127.0.0.1:{port}/postgres"


class Postgres(Process):
    def __init__(self, empty_cluster: Path, folder: Path, cleanup: contextlib.ExitStack) -> None:
        subprocess.run(["cp", "--archive", empty_cluster, folder], check=True)
        super().__init__(folder, cleanup)
        self.port = reserve_port(cleanup)

    def start(self) -> None:
        self.spawn([tool("postgres"), "-D", self.folder, f"--port={self.port}"], {}, **owner())
        if not until(lambda: self.psql("SELECT 1").returncode == 0, NOTICE_SECONDS):
            raise Breach(Rule.STAGING, "PostgreSQL does not start")

    def kill(self) -> None:
        """Ends it as a crash does. After SIGKILL, its shared memory would stay behind."""
        if self.child and self.is_running():
            self.thaw()
            self.send(signal.SIGQUIT)
            self.child.wait()
        super().kill()

    def psql(self, script: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [tool("psql"), "-XAtq", "--set=ON_ERROR_STOP=1", url_at(self.port)],
            input=script,
            env=clean_environment(),
            capture_output=True,
            text=True,
            check=False,
        )

    def run(self, script: str) -> str:
        done = self.psql(script)
        if done.returncode:
            raise Breach(Rule.STAGING, f"psql has failed: {done.stderr}")
        return done.stdout.strip()

    def set_read_only(self, is_read_only: bool) -> None:
        value = "on" if is_read_only else "off"
        (self.folder / "fault.conf").write_text(f"default_transaction_read_only = {value}\n")
        self.send(signal.SIGHUP)
        if not until(lambda: self.run("SHOW transaction_read_only") == value, NOTICE_SECONDS):
            raise Breach(Rule.STAGING, "PostgreSQL does not reload its settings")

    def set_full(self, is_full: bool) -> None:
        """While it is full, each new or changed row of any table gets the error of a full disk."""
        body = f"RAISE disk_full USING MESSAGE = '{FULL}'" if is_full else "RETURN NEW"
        self.run(f"""
            CREATE OR REPLACE FUNCTION take_room() RETURNS trigger LANGUAGE plpgsql
                AS $$ BEGIN {body}; END $$;
            SELECT format('CREATE OR REPLACE TRIGGER take_room BEFORE INSERT OR UPDATE ON %I
                           FOR EACH ROW EXECUTE FUNCTION take_room()', tablename)
                FROM pg_tables WHERE schemaname = 'public' AND {is_full} \\gexec
        """)
