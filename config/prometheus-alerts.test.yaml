# For `promtool test rules`. In each case the alert fires for the instance "bad" and not too early, and never for "good".

rule_files: [prometheus-alerts.yaml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="bad", job="lockstep"}', values: "1 0x60"}
      - {series: 'up{instance="good", job="lockstep"}', values: "1 0 1x59"}
    alert_rule_test:
      - {alertname: LockstepDown, eval_time: 2m, exp_alerts: []}
      - alertname: LockstepDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: bad, job: lockstep, severity: critical}
            exp_annotations:
              summary: Prometheus cannot scrape the daemon. It is not running, or the scraper's key is refused.

  - interval: 1m
    input_series:
      - {series: 'lockstep:healthy{instance="bad"}', values: "0x60"}
      - {series: 'lockstep:healthy{instance="good"}', values: "0x60"}
      - {series: 'lockstep:asleep{instance="bad"}', values: "0x60"}
      - {series: 'lockstep:asleep{instance="good"}', values: "1x60"}
    alert_rule_test:
      - {alertname: LockstepNotServing, eval_time: 4m, exp_alerts: []}
      - alertname: LockstepNotServing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: No replica can serve. The log has the cause.

  - interval: 1m
    input_series:
      - {series: 'lockstep:healthy{instance="bad"}', values: "1x60"}
      - {series: 'lockstep:healthy{instance="good"}', values: "0x60"}
      - {series: 'lockstep:replica_healthy{instance="bad", replica="1"}', values: "0x60"}
      - {series: 'lockstep:replica_healthy{instance="good", replica="1"}', values: "0x60"}
      - {series: 'lockstep:replica_healthy{instance="bad", replica="0"}', values: "1x60"}
      - {series: 'lockstep:replica_healthy{instance="good", replica="0"}', values: "0x60"}
    alert_rule_test:
      - {alertname: LockstepReplicaDown, eval_time: 4m, exp_alerts: []}
      - alertname: LockstepReplicaDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: bad, replica: "1", severity: warning}
            exp_annotations:
              summary: Replica 1 does not serve, and the others carry its load. See /status.

  - interval: 1m
    input_series:
      - {series: 'lockstep:replica_recoveries_total{instance="bad", replica="2"}', values: "0x5 1x55"}
      - {series: 'lockstep:replica_recoveries_total{instance="good", replica="2"}', values: "3x60"}
    alert_rule_test:
      - {alertname: LockstepRanksRestarted, eval_time: 5m, exp_alerts: []}
      - alertname: LockstepRanksRestarted
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: bad, replica: "2", severity: warning}
            exp_annotations:
              summary: The ranks of replica 2 were restarted after a fault. The log has the cause.

  - interval: 1m
    input_series:
      - {series: 'lockstep:request_success_total{instance="bad", finished_reason="error"}', values: "0x5 1x55"}
      - {series: 'lockstep:request_success_total{instance="good", finished_reason="error"}', values: "0x60"}
      - {series: 'lockstep:request_success_total{instance="bad", finished_reason="abort"}', values: "0+9x60"}
      - {series: 'lockstep:request_success_total{instance="good", finished_reason="abort"}', values: "0+9x60"}
    alert_rule_test:
      - {alertname: LockstepRequestsFail, eval_time: 5m, exp_alerts: []}
      - alertname: LockstepRequestsFail
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: bad, finished_reason: error, severity: warning}
            exp_annotations:
              summary: Requests have failed on the server's side. The log has their error codes.

  - interval: 1m
    input_series:
      - {series: 'lockstep:http_requests_total{instance="bad", status="429"}', values: "0+5x60"}
      - {series: 'lockstep:http_requests_total{instance="good", status="429"}', values: "0 0 5x58"}
    alert_rule_test:
      - {alertname: LockstepOverloaded, eval_time: 9m, exp_alerts: []}
      - alertname: LockstepOverloaded
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: bad, status: "429", severity: warning}
            exp_annotations:
              summary: Requests are being refused with 429. Add capacity, or raise server.max_queue.

  - interval: 1m
    input_series:
      - {series: 'lockstep:time_to_first_token_seconds_bucket{instance="bad", le="5.0"}', values: "0+90x60"}
      - {series: 'lockstep:time_to_first_token_seconds_bucket{instance="good", le="5.0"}', values: "0+99x60"}
      - {series: 'lockstep:time_to_first_token_seconds_bucket{instance="bad", le="10.0"}', values: "0+100x60"}
      - {series: 'lockstep:time_to_first_token_seconds_bucket{instance="good", le="10.0"}', values: "0+100x60"}
      - {series: 'lockstep:time_to_first_token_seconds_bucket{instance="bad", le="+Inf"}', values: "0+100x60"}
      - {series: 'lockstep:time_to_first_token_seconds_bucket{instance="good", le="+Inf"}', values: "0+100x60"}
    alert_rule_test:
      - {alertname: LockstepSlowFirstTokens, eval_time: 9m, exp_alerts: []}
      - alertname: LockstepSlowFirstTokens
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: One request in 20 waits over 5 s for its first token. Compare the queue's time with the prefill's.

  - interval: 1m
    input_series:
      - {series: 'lockstep:num_preemptions_total{instance="bad"}', values: "0+60x60"}
      - {series: 'lockstep:num_preemptions_total{instance="good"}', values: "0+1x60"}
    alert_rule_test:
      - {alertname: LockstepKvCacheTooSmall, eval_time: 9m, exp_alerts: []}
      - alertname: LockstepKvCacheTooSmall
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Requests keep being preempted. Lower scheduler.max_sequences, or set model.kv_dtype = fp8.

  - interval: 1m
    input_series:
      - {series: 'lockstep:weight_updates_failed_total{instance="bad"}', values: "0x5 1x55"}
      - {series: 'lockstep:weight_updates_failed_total{instance="good"}', values: "2x60"}
    alert_rule_test:
      - {alertname: LockstepUpdateFailed, eval_time: 5m, exp_alerts: []}
      - alertname: LockstepUpdateFailed
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: New weights were refused or rolled back. The log has the cause.

  - interval: 1m
    input_series:
      - {series: 'lockstep:replica_info{instance="bad", replica="0", state="ready", fingerprint="fp_new"}', values: "1x60"}
      - {series: 'lockstep:replica_info{instance="bad", replica="1", state="draining", fingerprint="fp_old"}', values: "1x60"}
      - {series: 'lockstep:replica_info{instance="good", replica="0", state="ready", fingerprint="fp_new"}', values: "1x60"}
      - {series: 'lockstep:replica_info{instance="good", replica="1", state="recovering", fingerprint="fp_new"}', values: "1x60"}
      - {series: 'lockstep:replica_info{instance="good", replica="2", state="failed"}', values: "1x60"}
    alert_rule_test:
      - {alertname: LockstepUpdateStuck, eval_time: 29m, exp_alerts: []}
      - alertname: LockstepUpdateStuck
        eval_time: 31m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Replicas have served different weights for 30 minutes. An update waits for their open requests.

  - interval: 1m
    input_series:
      - {series: 'lockstep:last_reload_refused{instance="bad"}', values: "0x5 1x55"}
      - {series: 'lockstep:last_reload_refused{instance="good"}', values: "0 1 0x58"}
    alert_rule_test:
      - {alertname: LockstepReloadRefused, eval_time: 5m, exp_alerts: []}
      - alertname: LockstepReloadRefused
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The last reload was refused, so the config on disk is not the one in force. The log has the cause.

  - interval: 1m
    input_series:
      - {series: 'lockstep:log_lines_lost_total{instance="bad"}', values: "0x5 40x55"}
      - {series: 'lockstep:log_lines_lost_total{instance="good"}', values: "7x60"}
    alert_rule_test:
      - {alertname: LockstepLogLinesLost, eval_time: 5m, exp_alerts: []}
      - alertname: LockstepLogLinesLost
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The console or a log file does not take the daemon's lines. Check the disk.
