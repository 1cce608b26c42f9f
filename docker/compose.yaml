# A Spark standalone cluster on one machine. docs/deployment.md says how to train on it.
# Whoever can reach Spark's master can run code, so only its web pages are published, on loopback.
name: psmesh

x-worker: &worker
  build: {context: .., dockerfile: docker/Dockerfile}
  command: spark-class org.apache.spark.deploy.worker.Worker spark://master:7077
  environment: &worker-environment
    SPARK_WORKER_CORES: ${WORKER_CORES:-1}
    SPARK_WORKER_MEMORY: ${WORKER_MEMORY:-2g}
    SPARK_WORKER_DIR: /home/psmesh/executors
  volumes:
    - &data ../data:/home/psmesh/data:ro
  depends_on: [master]

services:
  # Drivers run here too, so only this one has the runs.
  master:
    build: {context: .., dockerfile: docker/Dockerfile}
    hostname: master
    command: spark-class org.apache.spark.deploy.master.Master --host master
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:4040:4040"]
    volumes:
      - *data
      - ../examples:/home/psmesh/examples:ro
      - runs:/home/psmesh/runs

  worker:
    <<: *worker
    deploy: {replicas: 2}

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: {context: .., dockerfile: docker/Dockerfile, args: {DEVICE: cuda}}
    environment:
      <<: *worker-environment
      SPARK_WORKER_CORES: ${GPU_WORKER_CORES:-4}
      SPARK_WORKER_OPTS: >-
        -Dspark.worker.resource.gpu.amount=${GPUS:-1}
        -Dspark.worker.resource.gpu.discoveryScript=/usr/local/bin/find-gpus
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: "${GPUS:-1}", capabilities: [gpu]}

volumes:
  runs:
