version: 2.1

executors:
  machine:
    machine:
      image: ubuntu-2404:current

commands:
  load-image:
    steps:
      - attach_workspace:
          at: /tmp/workspace
      - run: docker load --input /tmp/workspace/image.tar

jobs:
  test:
    docker:
      - image: cimg/python:3.11
    resource_class: large
    environment:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - checkout
      - run: make test-all
      - run: make package-test
      - run: make docs
      - store_artifacts:
          path: build/manual

  build:
    executor: machine
    steps:
      - checkout
      - run:
          command: make image
          no_output_timeout: 30m
      - run: mkdir -p /tmp/workspace && docker save --output /tmp/workspace/image.tar bids_ecgcn
      - persist_to_workspace:
          root: /tmp/workspace
          paths: [image.tar]

  run-read-only:
    executor: machine
    steps:
      - checkout
      - load-image
      - run: make image-test RESULTS=/tmp/results
      - store_artifacts:
          path: /tmp/results

  deploy:
    executor: machine
    steps:
      - checkout
      - load-image
      - run: echo "$DOCKER_TOKEN" | docker login --username "$DOCKER_USER" --password-stdin
      - run: make image-push TAG="${CIRCLE_TAG#v}"

workflows:
  build-test-deploy:
    jobs:
      # A job runs for a tag only if it, and every job that it requires, has a tag filter.
      - test:
          filters: &always
            tags:
              only: /.*/
      - build:
          filters: *always
      - run-read-only:
          requires: [build]
          filters: *always
      - deploy:
          context: dockerhub
          requires: [test, run-read-only]
          filters:
            branches:
              ignore: /.*/
            tags:
              only: /^v?[0-9].*/
