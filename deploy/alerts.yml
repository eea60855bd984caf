groups:
  - name: kinestream
    rules:
      - alert: KinestreamAgentDown
        expr: up{job="kinestream"} == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The agent at {{ $labels.instance }} does not answer, so its jobs are not profiled"

      - alert: KinestreamOverBudget
        # The cost is an estimate that moves around the budget, so this leaves it room.
        # The median leaves out a first minute or a capture, and the last line a job that has ended.
        expr: |
          quantile_over_time(0.5, kinestream_overhead_ratio[10m])
          > on (job, instance) group_left () 1.5 * kinestream_budget_ratio
          and kinestream_overhead_ratio
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Profiling costs rank {{ $labels.rank }} on {{ $labels.instance }} {{ $value | humanizePercentage }}, which is over its budget"

      - alert: KinestreamSlowdown
        expr: kinestream_slowdown_ratio > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'Steps of rank {{ $labels.rank }} of job {{ $labels.group }} keep taking {{ $value | printf "%.1f" }} times as long as usual'

      - alert: KinestreamUploadsFailing
        expr: increase(kinestream_upload_failures_total[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot upload its store"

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

      - alert: KinestreamOutOfMemory
        expr: increase(kinestream_out_of_memory_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.instance }} has run out of GPU memory"

      - alert: KinestreamCrash
        # A process can crash before its first scrape, which `increase` alone would not see.
        expr: |
          increase(kinestream_crashes_total[10m]) > 0
          or (kinestream_crashes_total > 0 unless kinestream_crashes_total offset 10m)
        labels:
          severity: critical
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.instance }} has crashed"

      - alert: KinestreamLeak
        expr: kinestream_leak_seconds_left
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.instance }} leaks memory, and runs out in about {{ $value | humanizeDuration }}"

      - alert: KinestreamGpuIdle
        expr: sum without (cause) (rate(kinestream_gpu_idle_seconds_total[5m])) > 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.device }} of rank {{ $labels.rank }} is idle {{ $value | humanizePercentage }} of the time"

      # By job and not by process, so that a job which is restarted under its name is compared with
      # its earlier self, and never with another job.
      - record: job_name:kinestream_step_seconds:rate10m
        expr: |
          sum without (process) (
            rate(kinestream_step_duration_seconds_sum[10m])
            * ignoring (group, job_name) group_left (job_name)
            topk without (group, job_name) (1, kinestream_process_info)
            or ignoring (job_name) rate(kinestream_step_duration_seconds_sum[10m])
          )

      - record: job_name:kinestream_steps:rate10m
        expr: |
          sum without (process) (
            rate(kinestream_step_duration_seconds_count[10m])
            * ignoring (group, job_name) group_left (job_name)
            topk without (group, job_name) (1, kinestream_process_info)
            or ignoring (job_name) rate(kinestream_step_duration_seconds_count[10m])
          )

      - alert: KinestreamStepRegression
        expr: |
          (job_name:kinestream_step_seconds:rate10m / job_name:kinestream_steps:rate10m) / (
            sum_over_time(job_name:kinestream_step_seconds:rate10m[3h] offset 30m)
            / sum_over_time(job_name:kinestream_steps:rate10m[3h] offset 30m)
          ) > 1.2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: 'Steps of rank {{ $labels.rank }}{{ with $labels.job_name }} of job {{ . }}{{ end }} take {{ $value | printf "%.1f" }} times as long as before'

      - alert: KinestreamStraggler
        expr: kinestream_straggler_wait_ratio > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The other ranks wait for rank {{ $labels.rank }} {{ $value | humanizePercentage }} of the time"

      - alert: KinestreamSlowJob
        expr: kinestream_cause_saving_ratio{rule!="straggler"} > 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Fixing {{ $labels.rule }}{{ with $labels.rank }} on rank {{ . }}{{ end }} would save {{ $value | humanizePercentage }} of each step"
