# The demo on two worker machines and two servers:
#   BYTEPS_SECRET=$(openssl rand -hex 16) docker compose -f docker/compose.yaml up --build

x-job: &job
  DMLC_NUM_WORKER: "2"
  DMLC_NUM_SERVER: "2"
  DMLC_PS_ROOT_URI: scheduler
  DMLC_PS_ROOT_PORT: "9000"
  BYTEPS_SECRET: ${BYTEPS_SECRET:?set it to a random text, as from openssl rand -hex 16}

x-server: &server
  build: { context: .., dockerfile: docker/Dockerfile, target: server }
  cap_drop: [ALL]

x-worker: &worker
  build: { context: .., dockerfile: docker/Dockerfile, target: worker }
  cap_drop: [ALL]
  command: [python, examples/keras_digits.py]

services:
  scheduler:
    <<: *server
    environment: { <<: *job, DMLC_ROLE: scheduler }
  server:
    <<: *server
    environment: *job
    deploy: { replicas: 2 }
  worker-0:
    <<: *worker
    environment: { <<: *job, DMLC_WORKER_ID: "0" }
  worker-1:
    <<: *worker
    environment: { <<: *job, DMLC_WORKER_ID: "1" }
