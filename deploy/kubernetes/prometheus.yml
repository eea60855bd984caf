# For a Prometheus in the cluster, with the Secret `kinestream` mounted. It scrapes both sorts of agent.
rule_files:
  - alerts.yml # from deploy/

scrape_configs:
  - job_name: kinestream
    authorization:
      credentials_file: /etc/prometheus/secrets/kinestream/token
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      - source_labels:
          - __meta_kubernetes_pod_label_kinestream_scrape
          - __meta_kubernetes_pod_container_port_name
          - __meta_kubernetes_pod_phase
        regex: true;kinestream;Running
        action: keep
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: host
