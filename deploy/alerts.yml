groups:
  - name: kinestream
    rules:
      - alert: KinestreamDropping
        # A reason's series begins with its first drop, which `increase` alone would not see.
        expr: |
          increase(kinestream_dropped_total{stage!="viewer"}[5m]) > 0
          or (
            kinestream_dropped_total{stage!="viewer"} > 0
            unless kinestream_dropped_total offset 5m
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} drops activities at {{ $labels.stage }}: {{ $labels.reason }}"

      - alert: KinestreamUncountedLoss
        # Not for a job's killed processes, which are often its own workers.
        expr: time() - kinestream_uncounted_loss_end_timestamp_seconds{stage!="job"} < 300
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has lost activities at {{ $labels.stage }}: {{ $labels.reason }}"

      - alert: KinestreamHang
        expr: kinestream_hang_seconds > 0
        labels:
          severity: critical
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.instance }} has hung for {{ $value | humanizeDuration }}"

      - alert: KinestreamStuckRank
        expr: kinestream_stuck_rank > 0
        labels:
          severity: critical
        annotations:
          summary: "Job {{ $labels.group }} hangs because of rank {{ $labels.rank }}{{ with $labels.line }}, which is at {{ . }}{{ end }}"

      - alert: KinestreamGpuIdle
        expr: sum without (cause) (rate(kinestream_gpu_idle_seconds_total[5m])) > 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.device }} of rank {{ $labels.rank }} is idle {{ $value | humanizePercentage }} of the time"

      - alert: KinestreamStepRegression
        # Without `process`, so that a restarted job is compared with the one before it.
        expr: |
          (
            sum without (process) (rate(kinestream_step_duration_seconds_sum[10m]))
            / sum without (process) (rate(kinestream_step_duration_seconds_count[10m]))
          ) / (
            sum without (process) (rate(kinestream_step_duration_seconds_sum[3h] offset 30m))
            / sum without (process) (rate(kinestream_step_duration_seconds_count[3h] offset 30m))
          ) > 1.2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: 'Steps of rank {{ $labels.rank }} take {{ $value | printf "%.1f" }} times as long as before'

      - alert: KinestreamStraggler
        expr: kinestream_straggler_wait_ratio > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The other ranks wait for rank {{ $labels.rank }} {{ $value | humanizePercentage }} of the time"
