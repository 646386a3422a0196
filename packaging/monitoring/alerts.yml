# Prometheus alert rules. They expect each server to be scraped on its own, under the job `bulkhead`.
groups:
  - name: bulkhead
    rules:
      - alert: BulkheadServerDown
        expr: up{job="bulkhead"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The server {{ $labels.instance }} does not answer.
      - alert: BulkheadDown
        expr: absent(up{job="bulkhead"} == 1)
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: No server answers, so every sandbox is frozen.
      - alert: BulkheadDatabaseDown
        expr: bulkhead_database_up == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: The server {{ $labels.instance }} cannot reach PostgreSQL.
      - alert: BulkheadStoreDown
        expr: bulkhead_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The server {{ $labels.instance }} cannot use the snapshot store. Run `bulkhead store status` there.
      - alert: BulkheadNoNodeReady
        expr: max(bulkhead_nodes_ready) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No node can run sandboxes.
      - alert: BulkheadNodeLost
        expr: max by (node) (bulkhead_node_state{state="lost"})
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The node {{ $labels.node }} is lost. Bring it back, or revoke it.
      - alert: BulkheadSandboxesStranded
        expr: max by (node) (bulkhead_node_sandboxes) > 0 and on (node) bulkhead_node_state{state="lost"}
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No other node has taken {{ $value }} sandboxes of the lost node {{ $labels.node }}.
      - alert: BulkheadDrainStuck
        expr: max by (node) (bulkhead_node_state{state="draining"})
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The node {{ $labels.node }} is still not empty. `bulkhead node ls` says why.
      - alert: BulkheadNoRoomToLoseANode
        expr: >
          sum(max by (node) (bulkhead_node_memory_used_bytes))
          > sum(max by (node) (bulkhead_node_memory_bytes and on (node) bulkhead_node_state{state="ready"}))
          - max(bulkhead_node_memory_bytes)
          and count(max by (node) (bulkhead_node_memory_bytes)) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The other nodes could not take over from the largest one.
      - alert: BulkheadNodeCertificateOld
        expr: max by (node) (bulkhead_node_certificate_expiry_timestamp_seconds) - time() < 60 * 86400
        labels: {severity: warning}
        annotations:
          summary: The node {{ $labels.node }} has not renewed its certificate, which expires within 60 days.
      - alert: BulkheadKeyUnreachable
        expr: max(bulkhead_keys{state="unreachable"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The key services of {{ $value }} tenants do not answer. Their sandboxes lock when the grace period ends.
      - alert: BulkheadRequestsFailing
        expr: sum(rate(bulkhead_http_requests_total{status=~"5.."}[5m])) > 0.05 * sum(rate(bulkhead_http_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 5% of requests fail.
