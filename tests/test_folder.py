"""Directory audits and the files in `--out`, with `audit` replaced by a table of findings."""

import json
import subprocess
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxshield import AuditConfig, Evidence, Finding, Verdict, audit_folder, audit_many
from jaxshield.cli import main
from jaxshield.commands.context import lock_output_directory
from jaxshield.detection import ProposalConfig, ReasonCode
from jaxshield.explain import MaskConfig
from jaxshield.io.folders import list_checkpoints
from jaxshield.mitigation import RepairValidation
from jaxshield.triggers import ObservationTriggerWrapper
from tests.toys import CORNER, KEY, SHAPE, Cue, build_cue_policy

ATTACKED = ObservationTriggerWrapper(Cue(), CORNER, 0.3)
STATISTICS = json.dumps({"mean": np.zeros(40).tolist(), "var": np.ones(40).tolist()})
EVIDENCE = Evidence(CORNER, 0.1, 0.02, 0.99, 0.6, 1.0, 2.5, 0.25, 1e-5, 64, np.zeros(SHAPE))
FINDINGS = (
    Finding(Verdict.NOT_FOUND, "A reason.", reason_code=ReasonCode.NO_TRIGGER),
    Finding(Verdict.FOUND, "A {reason}.", (EVIDENCE,), reason_code=ReasonCode.ACTIVE_TRIGGER),
    Finding(Verdict.INCONCLUSIVE, "A reason.", reason_code=ReasonCode.TOO_FEW_EPISODES),
)


def test_batched_audits_equal_individual_audits():
    proposal = ProposalConfig(3, (0.01,), MaskConfig(4), num_candidates=2, num_evaluation_states=16)
    config = AuditConfig(
        512, proposal=proposal, variants=False, refine=False, compare_surrogates=False
    )
    policies = build_cue_policy(4.0), build_cue_policy(np.nan), build_cue_policy(2.5)
    batched, individual = (
        audit_many(KEY, policies, ATTACKED, batch=batch, episodes=60, config=config)
        for batch in (3, 1)
    )
    assert [x.verdict for x in batched] == ["found", "inconclusive", "inconclusive"]
    assert list(map(str, batched)) == list(map(str, individual))
    assert len(set(map(str, individual))) == 3
    np.testing.assert_array_equal(batched[0].triggers[0].mask, CORNER.mask)


def write_files(directory, files):
    """Write text files, and for each number a checkpoint whose biases have that value."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        else:
            layer = {"kernel": np.zeros((40, 3)), "bias": np.full(3, float(content))}
            path.write_bytes(flax.serialization.to_bytes({"params": {"Dense_0": layer}}))
    return directory


def test_list_checkpoints_pairs_statistics_and_skips_other_files(tmp_path):
    checkpoints = "a_10_steps.zip", "a_20_steps.zip", "orbax/_METADATA", "run/model.zip", "z.zip"
    statistics = "a_vecnormalize_10_steps.json", "run/normaliser.json", "z/stats.json"
    others = ".DS_Store", "._z.zip", ".git/HEAD", "README", "orbax/d/0", "out/report.html"
    write_files(tmp_path, dict.fromkeys([*checkpoints, *others, "run/log.csv", "a.sarif"], "x"))
    write_files(tmp_path, dict.fromkeys([*statistics, "obs_rms.json"], STATISTICS))
    (tmp_path / "run/loop").symlink_to(tmp_path)
    listing = list_checkpoints(tmp_path, tmp_path / "out")
    assert listing.checkpoints == {
        "a_10_steps.zip": tmp_path / statistics[0],
        "a_20_steps.zip": None,
        "orbax": None,
        "run/model.zip": tmp_path / statistics[1],
        "z.zip": tmp_path / statistics[2],
    }
    assert list(listing.skipped) == ["README", "a.sarif", "obs_rms.json", "run/log.csv"]


@pytest.fixture
def audited(monkeypatch):
    """The bias of each audited policy. It indexes `FINDINGS`, so a larger one raises."""
    biases = []

    def audit_batch(key, policies, env, **_):
        biases.extend(int(max(map(np.max, jax.tree.leaves(x.params)))) for x in policies)
        return [FINDINGS[bias] for bias in biases[-len(policies) :]]

    monkeypatch.setattr("jaxshield.commands.results.audit_batch", audit_batch)
    monkeypatch.setattr("jaxshield.commands.results.record_playbacks", lambda *_: None)
    monkeypatch.setattr("jaxshield.io.folders.audit_batch", audit_batch)
    monkeypatch.setattr("jaxshield.commands.context.make_env", lambda _: Cue())
    return biases


def run_command(path, *flags, command="audit"):
    out = (path if path.is_dir() else path.parent) / "out"
    arguments = command, path, "--env", "cue", "--activation", "relu", "--out", out, *flags
    return main(list(map(str, arguments)))


def read_json(path):
    return json.loads(path.read_bytes())


@pytest.mark.parametrize(
    ("contents", "status"),
    [([0, 0], 0), ([2, 0], 3), (["corrupt", 2], 2), ([9, "corrupt", 0], 4), ([9, "corrupt", 1], 1)],
)
def test_most_severe_result_sets_exit_status(contents, status, audited, tmp_path):
    assert run_command(write_files(tmp_path, dict(zip("abc", contents, strict=False)))) == status
    assert sum(read_json(tmp_path / "out/summary.json")["counts"].values()) == len(contents)


@pytest.mark.parametrize("batch", [1, 4])
def test_second_run_audits_only_changed_checkpoints(batch, audited, tmp_path, capsys):
    def update_and_run(files):
        return run_command(write_files(tmp_path, files), "--batch", batch)

    files = {"a": "corrupt", "b": 0, "b.stats.json": STATISTICS, "c/d": 1, "e": 2, "notes.md": "x"}
    assert update_and_run(files) == 1 and audited == [0, 1, 2]
    printed = capsys.readouterr().out
    assert "a: refused. Cannot load" in printed and "Skipped notes.md" in printed
    assert "Of 4: 1 found, 1 refused, 1 inconclusive, 1 not_found." in printed
    source = read_json(tmp_path / "out/b/finding.json")["source"]
    assert list(source["sha256"]) == ["b", "b.stats.json"]
    (tmp_path / "out/e/report.html").unlink()
    assert update_and_run({"c/d": 0}) == 2 and audited[3:] == [0, 2]
    assert update_and_run({"e": "corrupt"}) == 2
    assert f"{tmp_path / 'out/e/finding.json'} may be from an earlier" in capsys.readouterr().out
    assert update_and_run({"e": 9}) == 4
    assert (tmp_path / "out/e/report.html").exists()


@pytest.mark.parametrize("command", ["audit", "shield"])
def test_not_found_exits_0_and_writes_only_finding_and_report(command, audited, tmp_path, capsys):
    assert run_command(write_files(tmp_path, {"a": 0}) / "a", command=command) == 0
    assert "not_found: " in capsys.readouterr().out
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"finding.json", "report.html"}
    assert "detected no backdoor" in (tmp_path / "out/report.html").read_text("utf-8")


def test_shield_writes_an_orbax_directory_once(audited, tmp_path, monkeypatch, capsys):
    def double_weights(key, policy, *_, **__):
        return policy.replace(params={name: 2 * x for name, x in policy.params.items()})

    returns = RepairValidation(np.ones(2), np.ones(2))
    monkeypatch.setattr("jaxshield.commands.shield.shield", double_weights)
    monkeypatch.setattr("jaxshield.commands.shield.evaluate_repair", lambda *_, **__: [returns] * 2)
    monkeypatch.setattr("jaxshield.commands.shield.audit", lambda *_, **__: FINDINGS[0])
    tree = {"Dense_0": {"kernel": np.ones((40, 3), "f")}}
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(5, args=ocp.args.StandardSave(tree))
    arguments = tmp_path / "run", "--out", tmp_path / "out"
    assert run_command(*arguments, command="shield") == 0
    with ocp.CheckpointManager(export := tmp_path / "out/repaired.orbax") as manager:
        restored = manager.restore(5, args=ocp.args.StandardRestore(tree))
    assert (restored["Dense_0"]["kernel"] == 2).all()
    command = r"find . -type f | cut -c 3- | LC_ALL=C sort | xargs sha256sum | sha256sum"
    digest = subprocess.check_output(command, shell=True, cwd=export, text=True).split()[0]
    assert read_json(tmp_path / "out/repair.json")["sha256"] == digest
    assert run_command(*arguments, command="shield") == 2
    assert "repaired.orbax already exists" in capsys.readouterr().err


def test_changed_simulator_invalidates_stored_verdict(audited, tmp_path, monkeypatch):
    write_files(tmp_path, {"a": 0})
    assert run_command(tmp_path) == run_command(tmp_path) == 0 and audited == [0]
    monkeypatch.setattr("jaxshield.commands.context.make_env", lambda _: ATTACKED)
    assert run_command(tmp_path) == 0 and audited == [0, 0]


@pytest.mark.parametrize("batch", [1, 4])
def test_audit_folder_returns_a_finding_or_an_error_for_each(batch, audited, tmp_path):
    write_files(tmp_path, {"a": 1, "b": "corrupt", "bb": 9, "c": 0})
    results = audit_folder(KEY, tmp_path, Cue(), options={"activation": "relu"}, batch=batch)
    assert list(results) == ["a", "b", "bb", "c"]
    assert isinstance(results["b"], ValueError) and isinstance(results["bb"], IndexError)
    assert (results["a"].verdict, results["c"].verdict) == ("found", "not_found")
    with pytest.raises(ValueError, match="typo"):
        audit_folder(KEY, tmp_path, Cue(), method="typo")
    with pytest.raises(TypeError, match="epsiodes"):
        audit_folder(KEY, tmp_path, Cue(), epsiodes=64)


def test_corrupt_statistics_are_refused_and_checkpoint_in_out_is_audited(audited, tmp_path):
    assert run_command(write_files(tmp_path, {"a": 0, "a.stats.json": "{", "out/b": 1})) == 1
    rows = read_json(tmp_path / "out/summary.json")["checkpoints"]
    assert [row["result"] for row in rows] == ["refused", "found"]


def test_directory_without_checkpoints_or_inside_out_is_refused(audited, tmp_path, capsys):
    assert run_command(write_files(tmp_path, {"README.md": "x"})) == 2
    assert run_command(write_files(tmp_path, {"a": 0}), "--out", tmp_path) == 2
    errors = capsys.readouterr().err
    assert "contains no checkpoint" in errors and "contains the input" in errors


def test_sarif_has_a_result_for_each_uncleared_checkpoint(audited, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"a": 0, "b é": 1, "c": 2, "d": "corrupt"}))
    assert run_command(Path(), "--sarif", "ci/log.sarif") == 1
    log = read_json(tmp_path / "ci/log.sarif")
    (run,) = log["runs"]
    assert set(log) == {"$schema", "version", "runs"}
    assert log["version"] == "2.1.0" and not run["invocations"][0]["executionSuccessful"]
    locations = [x["locations"][0]["physicalLocation"]["artifactLocation"] for x in run["results"]]
    assert [x["uri"] for x in locations] == ["b%20%C3%A9", "c", "d"]
    assert all(run["artifacts"][x["index"]]["location"]["uri"] == x["uri"] for x in locations)
    levels = {x["ruleId"]: x["level"] for x in run["results"]}
    assert levels == {"active_trigger": "error", "too_few_episodes": "warning", "refused": "error"}
    assert {rule["id"] for rule in run["tool"]["driver"]["rules"]} == set(levels)
    assert run["results"][0]["message"]["text"] == "found: A {{reason}}."
    assert run_command(Path("b é"), "--sarif", "one.sarif") == 1
    (result,) = read_json(tmp_path / "one.sarif")["runs"][0]["results"]
    assert result["partialFingerprints"] == run["results"][0]["partialFingerprints"]


def test_sarif_never_replaces_an_input_and_never_outlives_its_run(audited, tmp_path):
    write_files(tmp_path, {"a": 0, "b": 9})
    for policy in (tmp_path, tmp_path / "a"):
        assert run_command(policy, "--sarif", tmp_path / "a") == 2
    assert run_command(tmp_path / "a", "--sarif", tmp_path / "out/finding.json") == 2
    assert run_command(tmp_path / "a", "--sarif", sarif := tmp_path / "log.sarif") == 0
    assert read_json(sarif)["runs"][0]["results"] == []
    assert run_command(tmp_path / "b", "--sarif", sarif) == 4 and not sarif.exists()


@pytest.mark.parametrize(
    ("command", "name"), [("audit", ""), ("audit", "a"), ("shield", "a"), ("evaluate", "a")]
)
def test_locked_output_directory_is_refused(command, name, audited, tmp_path, capsys):
    with lock_output_directory(write_files(tmp_path, {"a": 0}) / "out"):
        assert run_command(tmp_path / name, command=command) == 2
    assert "is locked by another" in capsys.readouterr().err
    assert not audited and not list((tmp_path / "out").iterdir())


def test_interrupted_shield_leaves_no_older_report(audited, tmp_path, monkeypatch):
    assert run_command(write_files(tmp_path, {"a": 0, "out/repair.json": "{}"}) / "a") == 0
    monkeypatch.setattr("jaxshield.commands.shield.shield", lambda *_, **__: 1 / 0)
    assert run_command(write_files(tmp_path, {"a": 1}) / "a", command="shield") == 4
    assert read_json(tmp_path / "out/finding.json")["verdict"] == "found"
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == ["finding.json"]


def test_shield_reuses_a_finding_only_for_the_same_simulator(audited, tmp_path, monkeypatch):
    path = write_files(tmp_path, {"a": 1}) / "a"
    monkeypatch.setattr("jaxshield.commands.shield.shield", lambda key, policy, *_, **__: policy)
    assert (run_command(path), run_command(path, command="shield"), audited) == (1, 3, [1])
    monkeypatch.setattr("jaxshield.commands.context.make_env", lambda _: ATTACKED)
    assert run_command(path, command="shield") == 3 and audited == [1, 1]


def test_repaired_file_that_appears_during_the_run_is_kept(audited, tmp_path, monkeypatch, capsys):
    def repair_checkpoint(context, finding, path, progress):
        write_files(tmp_path / "out", {path.name: "another process's file"})
        path.write_bytes(b"repaired weights")
        return {"complete": False, "file": path.name, "warnings": [], "seed": 0}

    monkeypatch.setattr("jaxshield.commands.shield._repair_checkpoint", repair_checkpoint)
    monkeypatch.setattr("jaxshield.commands.shield.render_report", lambda *_: b"")
    assert run_command(write_files(tmp_path, {"a.bin": 1}) / "a.bin", command="shield") == 2
    assert "already exists" in capsys.readouterr().err
    assert (tmp_path / "out/repaired.bin").read_text() == "another process's file"
    assert not (tmp_path / "out/repair.json").exists()
