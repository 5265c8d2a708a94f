# A Prometheus rule file, once POOL is replaced by the workers' `job` label and NAMESPACE by their namespace.
groups:
  - name: stoker
    rules:
      - alert: StokerTrainersStarved
        expr: |
          sum by (job, loader, run, cause) (rate(stoker_worker_trainer_wait_seconds_total{job="POOL"}[5m]))
            / ignoring (cause) group_left
          sum by (job, loader, run) (rate(stoker_worker_trainer_seconds_total{job="POOL"}[5m]))
            > 0.1
        for: 15m
        labels:
          severity: warning
          namespace: "NAMESPACE"
        annotations:
          summary: >-
            Trainers wait {{ $value | humanizePercentage }} of their time for the loader {{ $labels.loader }}
            {{- with $labels.run }} of the run {{ . }}{{ end }} (cause: {{ $labels.cause }}).
          description: >-
            {{ if eq $labels.cause "workers" -}}
            Samples are made too slowly. If all executors are busy, add replicas. If some idle, the source is one
            stream or has a very slow sample: run `stoker profile` on it.
            {{- $busy := `sum(rate(stoker_worker_busy_seconds_total{job="POOL"%s}[5m]))` }}
            {{- $used := printf $busy (printf ", loader=%q, run=%q" $labels.loader $labels.run) }}
            {{- $full := printf `%s >= 0.75 * sum(stoker_worker_executors{job="POOL"})` (printf $busy "") }}
            {{- $more := printf "%s * %f / clamp_min(vector(1 - %f), 0.05)" $used $value $value }}
            {{- with printf "clamp_min(ceil(%s), 1) and %s" $more $full | query }}
            About {{ . | first | value | printf "%.0f" }} more executors would end the wait.
            {{- end }}
            {{- else if eq $labels.cause "network" -}}
            Batches are ready, and travel too slowly, so more replicas will not help. Send fewer bytes (uint8,
            smaller crops), or put the workers on a faster link. `stoker connect` measures it.
            {{- else if eq $labels.cause "device" -}}
            Copies to the GPU are too slow, so more replicas will not help. Send fewer bytes, and convert them on
            the device.
            {{- else -}}
            No worker has the job ready. Look for job_failed in the workers' logs, find what is slow with
            `stoker profile`, and keep the job warm with `preload`.
            {{- end }}

      - alert: StokerNoReadyWorkers
        # absent() also holds when the pods are gone, or cannot be scraped.
        expr: absent(stoker_worker_ready{job="POOL"} == 1)
        for: 5m
        labels:
          severity: critical
          namespace: "NAMESPACE"
          job: "POOL"
        annotations:
          summary: The pool POOL has no ready worker.
          description: >-
            Trainers wait, and fail after their outage_timeout. Run `kubectl -n NAMESPACE get pods`. If the pods
            run but are not ready, a preload is slow or has failed: see job_failed in their logs. If they are
            ready, Prometheus cannot scrape them: check networkPolicy.metricsFrom.

      - alert: StokerWorkerRestarted
        # A pod keeps its `instance` when its container restarts, and a rollout's pods have new ones.
        expr: max by (job, instance) (changes(stoker_worker_start_time_seconds{job="POOL"}[30m])) > 0
        labels:
          severity: warning
          namespace: "NAMESPACE"
        annotations:
          summary: The worker {{ $labels.instance }} has restarted {{ $value }} time(s) in 30 minutes.
          description: >-
            It has lost its warm jobs. `kubectl -n NAMESPACE describe pod {{ $labels.instance }}` has the reason under
            Last State, and `kubectl logs --previous` has the log. If it was OOMKilled, raise
            resources.limits.memory or lower worker.memoryPercent.

      - alert: StokerWorkerUnreachable
        # A container that dies before each scrape never shows its start time.
        expr: max by (job, instance) (up{job="POOL"}) == 0 and on (job) stoker_worker_ready{job="POOL"} == 1
        for: 10m
        labels:
          severity: warning
          namespace: "NAMESPACE"
        annotations:
          summary: The worker {{ $labels.instance }} has not answered for 10 minutes, while others of POOL do.
          description: >-
            Its container keeps restarting, or its node is cut off. Run
            `kubectl -n NAMESPACE describe pod {{ $labels.instance }}`.

      - alert: StokerExecutorsCrashing
        expr: |
          sum by (job, reason) (
            increase(stoker_worker_executor_restarts_total{job="POOL", reason=~"crash|timeout"}[15m])
          ) >= 5
        labels:
          severity: warning
          namespace: "NAMESPACE"
        annotations:
          summary: >-
            {{ $value | printf "%.0f" }} executors of POOL were lost in 15 minutes (reason: {{ $labels.reason }}).
          description: >-
            {{ if eq $labels.reason "crash" -}}
            A callback crashes in native code, or the kernel kills it for memory. Look for OOM kills, and raise
            resources.limits.memory if there are any.
            {{- else -}}
            Samples take longer than their loader's sample_timeout. Check the storage that they read, or raise it.
            {{- end }}
            A sample that does it three times stops its trainer, whose error has the index and the stack.

      - alert: StokerMemoryPressure
        # Idle jobs are left out: they may fill what is free, and go when it is needed.
        expr: |
          sum by (job, instance) (stoker_worker_job_memory_bytes{job="POOL", state="active"})
            / max by (job, instance) (stoker_worker_job_memory_limit_bytes{job="POOL"})
            > 0.9
          or
          sum by (job, instance) (increase(stoker_worker_job_evictions_total{job="POOL", reason="too_large"}[30m]))
            > 0
        for: 5m
        labels:
          severity: warning
          namespace: "NAMESPACE"
        annotations:
          summary: Jobs in use on {{ $labels.instance }} hold over 90% of its memory for jobs, or one was ended for it.
          description: >-
            At 100% the largest job is ended, and its trainers fail. `stoker top` shows which that is. Raise
            resources.limits.memory, load less in set-up, or give that job a pool of its own.

      - alert: StokerRepeatedColdStarts
        # Of one worker, since a new job is cold once on each. Release 0.1 also counts a profile's two.
        expr: >-
          max by (job) (
            increase(stoker_worker_starts_total{job="POOL", state="cold"}[1h])
            unless on (job, instance)
            max_over_time(stoker_worker_busy_seconds_total{job="POOL", loader="stoker profile"}[1h])
          ) >= 5
        labels:
          severity: info
          namespace: "NAMESPACE"
        annotations:
          summary: A worker of POOL has set up {{ $value | printf "%.0f" }} jobs in an hour.
          description: >-
            At level INFO each trainer logs why its job was cold. If the source differs between runs, give it a
            `key` or build it with a Factory. If the job was evicted, raise resources.limits.memory or
            worker.idleSeconds. Edits to the code are meant to be cold.
