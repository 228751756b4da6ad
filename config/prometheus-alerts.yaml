# Alert rules for Prometheus's `rule_files`. docs/monitoring.md explains them; adjust the thresholds to your traffic.
# They assume a scrape job named lockstep, and the default server.metric_prefix.
# After a change: promtool test rules prometheus-alerts.test.yaml

groups:
  - name: lockstep
    rules:
      - alert: LockstepDown
        expr: up{job="lockstep"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape the daemon. It is not running, or the scraper's key is refused.

      # Allow for the time that your model takes to download and load.
      - alert: LockstepNotServing
        expr: lockstep:healthy == 0 unless lockstep:asleep == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica can serve. The log has the cause.

      - alert: LockstepReplicaDown
        expr: lockstep:replica_healthy == 0 and ignoring (replica) lockstep:healthy == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.replica }} does not serve, and the others carry its load. See /status.

      - alert: LockstepRanksRestarted
        expr: increase(lockstep:replica_recoveries_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: The ranks of replica {{ $labels.replica }} were restarted after a fault. The log has the cause.

      - alert: LockstepRequestsFail
        expr: increase(lockstep:request_success_total{finished_reason="error"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests have failed on the server's side. The log has their error codes.

      - alert: LockstepOverloaded
        expr: rate(lockstep:http_requests_total{status="429"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are being refused with 429. Add capacity, or raise server.max_queue.

      - alert: LockstepSlowFirstTokens
        expr: histogram_quantile(0.95, rate(lockstep:time_to_first_token_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 waits over 5 s for its first token. Compare the queue's time with the prefill's.

      - alert: LockstepKvCacheTooSmall
        expr: rate(lockstep:num_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests keep being preempted. Lower scheduler.max_sequences, or set model.kv_dtype = fp8.

      - alert: LockstepUpdateFailed
        expr: increase(lockstep:weight_updates_failed_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: New weights were refused or rolled back. The log has the cause.

      - alert: LockstepUpdateStuck
        expr: count without (fingerprint) (count without (replica, state) (lockstep:replica_info{fingerprint!=""})) > 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Replicas have served different weights for 30 minutes. An update waits for their open requests.

      - alert: LockstepReloadRefused
        expr: lockstep:last_reload_refused == 1
        labels: {severity: warning}
        annotations:
          summary: The last reload was refused, so the config on disk is not the one in force. The log has the cause.

      - alert: LockstepLogLinesLost
        expr: increase(lockstep:log_lines_lost_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The console or a log file does not take the daemon's lines. Check the disk.
