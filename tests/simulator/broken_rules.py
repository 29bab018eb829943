"""Breaks each rule of docs/protocol.md in a copy of the tree, and expects the simulator to notice.

`scripts/acceptance broken-rules` runs this. With --check it only makes sure that every edit still
fits the code, which takes no time and so is a test in CI.
"""

import argparse
import pathlib
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

ROOT = pathlib.Path(__file__).resolve().parents[2]
COPY = ROOT / "build/broken-rules"
SEEDS = 20_000


class Break(NamedTuple):
    rule: str
    change: str
    promise: str  # The check that must fail, as history.h names it.
    edits: list[tuple[str, str, str]]  # A file under lib/protocol, its text, and the new text.


BREAKS = [
    Break(
        "1",
        "Count a no as a yes",
        "a commit needs every yes",
        [("lighthouse/ballot.cc", "if (report->vote().yes()) {", "if (true) {")],
    ),
    Break(
        "2",
        "Go on waiting for a rank that is lost",
        "progress",
        [("lighthouse/epoch.cc", "if (!members_.losses().empty()) {", "if (false) {")],
    ),
    Break(
        "3",
        "Announce a start or an ending before it is stored",
        "stored before it is announced",
        [("lighthouse/job_log.cc", "if (!claimed_ || storing_) return", "if (!claimed_) return")],
    ),
    Break(
        "3",
        "Overwrite a record that has a later term",
        "terms only grow",
        [("lighthouse/job_log.cc", "if (record->term() > leader_.term) {", "if (false) {")],
    ),
    Break(
        "4",
        "Let a rank report to a lower term",
        "terms only grow",
        [
            ("rank/leader_link.cc", "if (welcome.term() < identity_.term() ||", "if ("),
            ("lighthouse/lighthouse.cc", "if (hello.term() > leader_.term ||", "if ("),
        ],
    ),
    Break(
        "5",
        "Abort a step that is in doubt",
        "an ending stands",
        [("lighthouse/epoch.cc", "end.commits_open_round = !", "end.commits_open_round &= !")],
    ),
    Break(
        "6",
        "Ignore a report's later round",
        "progress",
        [("lighthouse/ballot.cc", "Open(report->round());", "return;")],
    ),
    Break(
        "7",
        "End an inherited epoch cleanly",
        "ranks agree on whether an epoch goes on",
        [("lighthouse/epoch.cc", ".kind = may_have_gone_on ?", ".kind = false ?")],
    ),
    Break(
        "8",
        "Let a new leader abort a step after a prepared ending",
        "an ending stands",
        [("lighthouse/epoch.cc", "end.commits_open_round && in_last_round() ?", "false ?")],
    ),
    Break(
        "8",
        "Announce a start that differs from the prepared one with no write",
        "stored before it is announced",
        [("lighthouse/job_log.cc", " && StartsAsPrepared(next, *prepared);", ".has_value();")],
    ),
    Break(
        "9",
        "Store the secret of a job with encrypt",
        "an encrypted job's secret is never stored",
        [("lighthouse/stored_form.cc", "if (stored.settings().encrypt())", "if (false)")],
    ),
    Break(
        "9",
        "Go on with an epoch whose secret a rank cannot be told",
        "progress",
        [("lighthouse/epoch.cc", "if (secret_wanted_) {", "if (false) {")],
    ),
    Break(
        "Rolling",
        "Take partial state for a holder's",
        "partial state is never taken for whole",
        [("lighthouse/planner.cc", "if (position.damaged() ||", "if (")],
    ),
    Break(
        "Rolling",
        "Leave a rolling member out of a retry",
        "those that follow the job miss no update",
        [("lighthouse/gathering.cc", "if (HasRolledAlong(job, healer)) {", "if (false) {")],
    ),
    Break(
        "Spares",
        "Change the quorum for a cold spare",
        "epochs do not change for nothing",
        [("lighthouse/admission.cc", "(replica.hot_spare ? Most", "(true ? Most")],
    ),
    Break(
        "Cordons",
        "Let a newcomer on a cordoned node into a quorum",
        "no newcomer gets past a cordon",
        [("lighthouse/gathering.cc", " && !KeptOutByCordon(job, replica)) {", ") {")],
    ),
    Break(
        "Cordons",
        "Take over without the orders in the leader record",
        "a stored cordon or drain lasts",
        [("lighthouse/election.cc", "orders_ = leader.orders();", "")],
    ),
    Break(
        "Relay",
        "Keep ranks that wait for a welcome off a sidecar's next stream",
        "progress",
        [("relay/relay.cc", "  open_ = true;", "  open_ = sessions_.empty();")],
    ),
]


def edited_files(change: Break) -> dict[str, str]:
    files: dict[str, str] = {}
    for name, old, new in change.edits:
        path = f"lib/protocol/{name}"
        text = files.get(path) or (ROOT / path).read_text(encoding="utf-8")
        if text.count(old) != 1:
            sys.exit(f"{path} no longer has {old!r} exactly once; update {__file__}")
        files[path] = text.replace(old, new)
    return files


def make_copy() -> None:
    shutil.rmtree(COPY, ignore_errors=True)
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for path in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / path).is_file():
            (COPY / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / path, COPY / path)
    # Broken code may well have unused variables.
    configure = ["cmake", "--preset", "release", "-DLIGHTSHIP_WERROR=OFF"]
    subprocess.run(configure, cwd=COPY, check=True, stdout=subprocess.DEVNULL)


def first_seed_to_break(promise: str) -> str | None:
    build = ["cmake", "--build", "--preset", "release", "--target", "lightship_simulate"]
    built = subprocess.run(build, cwd=COPY, capture_output=True, text=True, check=False)
    if built.returncode != 0:
        sys.exit(built.stdout)
    command = [str(COPY / "build/bin/lightship_simulate"), "1", str(SEEDS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as simulator:
        assert simulator.stdout is not None
        for line in simulator.stdout:
            if found := re.match(rf"seed (\d+): {re.escape(promise)}: ", line):
                simulator.kill()
                return found[1]
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check_only = parser.parse_args().check
    edits = [edited_files(change) for change in BREAKS]
    if check_only:
        return 0
    make_copy()
    unnoticed = 0
    for change, files in zip(BREAKS, edits, strict=True):
        for path, text in files.items():
            (COPY / path).write_text(text, encoding="utf-8")
        seed = first_seed_to_break(change.promise)
        for path in files:
            shutil.copy(ROOT / path, COPY / path)
        unnoticed += seed is None
        finding = f"seed {seed} breaks" if seed else f"FAILED: none of {SEEDS} seeds breaks"
        print(f'Rule {change.rule}. {change.change}: {finding} "{change.promise}"', flush=True)
    print(f"{len(BREAKS) - unnoticed} passed, {unnoticed} failed")
    return 1 if unnoticed else 0


if __name__ == "__main__":
    sys.exit(main())
