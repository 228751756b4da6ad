"""The dashboard, alert rules and Kubernetes manifest in config/, against a real Prometheus and a real daemon."""

from __future__ import annotations

import json
import math
import re
import signal
from pathlib import Path

import kubernetes_validate
import psutil
import pytest
import yaml

from tests.fixtures.adapters import write_adapter
from tests.fixtures.checkpoints import make_config, write_checkpoint
from tests.support.access import GuardedDaemon
from tests.support.daemon import ROOT, wait_until
from tests.support.faults import kill, wait_for_incarnation
from tests.support.network import unshare
from tests.support.prometheus import prometheus, promtool

CONFIG = ROOT / "config"
ALERTS = CONFIG / "prometheus-alerts.yaml"
ALERT_CASES = CONFIG / "prometheus-alerts.test.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
MANIFEST = {each["kind"]: each for each in yaml.safe_load_all((CONFIG / "kubernetes.yaml").read_text())}
KEY, METRICS_KEY = "the-long-key-of-a-client", "the-long-key-of-the-scraper"


def test_promtool_fires_each_alert() -> None:
    code, said = promtool("test", "rules", ALERT_CASES)
    assert code == 0, "\n".join(said)
    checks = [check for case in yaml.safe_load(ALERT_CASES.read_text())["tests"] for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == {rule["alert"] for rule in RULES}


def write_keys(folder: Path) -> None:
    (folder / "api-keys").write_text(f"{KEY}\n")
    (folder / "metrics-keys").write_text(f"{METRICS_KEY}\n")


def test_prometheus_has_data_for_every_query_and_alerts_on_a_fault(tiny_model: Path, tmp_path: Path) -> None:
    write_keys(tmp_path)
    write_adapter(tmp_path / "adapter", make_config("llama"), seed=1)
    settings = {
        "model.name": "tiny",
        "adapter.support.path": tmp_path / "adapter",
        "server.api_key_file": tmp_path / "api-keys",
        "server.metrics_key_file": tmp_path / "metrics-keys",
        "world.replicas": 2,
        "scheduler.speculation": "ngram",
    }
    dashboard = (CONFIG / "grafana-dashboard.json").read_text()
    variables = {
        "${prefix}": "lockstep:",
        "$model": "tiny",
        "$instance": ".*",
        "$__rate_interval": "1m",
        "$__range": "1h",
    }
    for name, value in variables.items():
        dashboard = dashboard.replace(name, value)
    board = json.loads(dashboard)
    queries = [target["expr"] for panel in board["panels"] for target in panel.get("targets", [])]
    menus = [re.fullmatch(r"label_values\((.*), (\w+)\)", each["query"]) for each in board["templating"]["list"]]
    queries += [f"count by ({menu[2]}) ({menu[1]})" for menu in menus if menu]
    assert len(queries) > 30

    # The scrape job is the one in the docs.
    (job,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/monitoring.md").read_text(encoding="utf-8"), re.DOTALL)
    with GuardedDaemon(tiny_model, settings, key=KEY) as daemon:
        job = job.replace("127.0.0.1:8000", f"{daemon.host}:{daemon.port}")
        job = job.replace("/etc/prometheus/lockstep-key", str(tmp_path / "metrics-keys"))
        with prometheus(tmp_path, yaml.safe_load(job)["scrape_configs"][0], [ALERTS]) as server:
            wait_until(lambda: server.values("lockstep:healthy") == [1], "the first scrape", 60)
            for model in ("tiny", "support") * 2:
                daemon.complete([9] * 70, model=model, max_tokens=30, logit_bias={"9": 100})

            def unanswered() -> list[str]:
                return [query for query in queries if not any(map(math.isfinite, server.values(query)))]

            wait_until(lambda: server.values("lockstep:generation_tokens_total offset 1s") == [120], "more scrapes")
            assert unanswered() == []
            selectors = re.findall(r"(?:lockstep:\w+|\bup)(?:\{.*?\})?", " ".join(rule["expr"] for rule in RULES))
            assert [selector for selector in selectors if not server.values(selector)] == []

            assert server.get("alerts")["alerts"] == []
            wait_for_incarnation(daemon, kill(daemon, rank=1))
            (firing,) = wait_until(
                lambda: [each["labels"] for each in server.get("alerts")["alerts"] if each["state"] == "firing"],
                "an alert",
            )
            assert (firing["alertname"], firing["replica"]) == ("LockstepRanksRestarted", "1")


def test_the_manifest_fits_the_schema_of_kubernetes() -> None:
    version = kubernetes_validate.latest_version()
    for resource in MANIFEST.values():
        kubernetes_validate.validate(resource, version, strict=True)
    misspelt = json.loads(json.dumps(MANIFEST["Deployment"]).replace("readinessProbe", "readynessProbe"))
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, version, strict=True)


def test_the_manifests_config_passes_its_probes_and_stops_gracefully(tmp_path: Path) -> None:
    """As process 1 of its namespace, which gets no signal that it does not handle."""
    pod = MANIFEST["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    ((name, config),) = MANIFEST["ConfigMap"]["data"].items()
    assert container["args"] == ["-c", f"{mounts['config']}/{name}"]
    assert f"listen = 0.0.0.0:{container['ports'][0]['containerPort']}\n" in config
    assert pod["terminationGracePeriodSeconds"] > int(re.findall(r"\ndrain_seconds = (\d+)", config)[0])
    (tmp_path / name).write_text(config.replace(mounts["keys"], str(tmp_path)))
    write_keys(tmp_path)
    model = write_checkpoint(tmp_path / "model", overrides={"max_position_embeddings": 32_768})
    settings = {"server.drain_seconds": None, "server.drain_notice_seconds": 1}
    options = {"arguments": ["-c", tmp_path / name], "launcher": unshare("-pf", "--mount-proc", "--kill-child")}
    daemon = GuardedDaemon(model, settings, key=KEY, **options)

    def probes() -> list[int]:
        paths = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
        return [daemon.request("GET", path, None, {}).status for path in paths]

    try:
        daemon.ready()
        assert probes() == [200, 200, 200]
        (front,) = psutil.Process(daemon.pid).children()
        assert Path(f"/proc/{front.pid}/status").read_text().count(f"NSpid:\t{front.pid}\t1\n") == 1
        with daemon.stream("/v1/completions", prompt=[5, 6], max_tokens=500, ignore_eos=True) as stream:
            ranks = front.children()
            for rank in ranks:
                rank.suspend()
            front.send_signal(signal.SIGTERM)
            wait_until(lambda: probes() == [200, 200, 503], "the pod to be no longer ready")
            for rank in ranks:
                rank.resume()
            assert list(stream)[-1]["choices"][0]["finish_reason"] == "length"
        assert daemon.wait() == 0
    finally:
        daemon.discard()
