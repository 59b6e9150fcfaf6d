# Proves on GitHub's own runners what act cannot. It needs no secret.
name: Smoke

on:
  workflow_dispatch:
  push:
    branches: [main]
    paths: [mutex.py, action.yml, contrib/post-step/**, .github/workflows/smoke.yml]

permissions:
  contents: write

# Fixed names, because every name leaves a ref that counts its tokens.
concurrency: smoke

defaults:
  run:
    shell: bash

env:
  MUTEX_DATABASE_URL: github://${{ github.repository }}

jobs:
  # Each lease is shorter than its job, so only the renewer can keep it.
  hold:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: linux, os: ubuntu-latest, container: "" }
          - { name: macos, os: macos-latest, container: "" }
          - { name: windows, os: windows-latest, container: "" }
          - { name: container, os: ubuntu-latest, container: "python:3.9-slim" }
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.container }}
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: ./
        with:
          command: lock
          id: smoke-renewed-${{ matrix.name }}
          expiration: 30
          max-wait: 2m
      - name: Take a lock that only the post step can end in time
        uses: ./
        with:
          command: lock
          id: smoke-post-${{ matrix.name }}
          expiration: 30m
          max-wait: 0
      - name: The post step is in the runner's temp folder, not in the workspace
        run: |
          test -f "$RUNNER_TEMP/_runner_file_commands/mutex-post-step/hook.cjs"
          test ! -e .mutex-post-step
      - id: refused
        uses: ./
        continue-on-error: true
        with:
          action: acquire
          lock_name: smoke-post-${{ matrix.name }}
          timeout: 0
      - name: The other spelling was shut out, and the failed step has outputs
        env:
          GOT: ${{ steps.refused.outcome }} ${{ steps.refused.outputs.acquired }} ${{ steps.refused.outputs.lock_ref }}
          WANTED: failure false refs/locks/smoke-post-${{ matrix.name }}
        run: test "$GOT" = "$WANTED"
      - id: path
        uses: ./
        env:
          MUTEX_DATABASE_URL: sqlite:///tmp/mutex-smoke.db
        with:
          command: lock
          id: /like/a/path
      - name: An id that looks like a path stays as it is
        env:
          GOT: ${{ steps.path.outputs.id }}
        run: test "$GOT" = /like/a/path
      - run: sleep 45
      - uses: ./
        with:
          command: check
          id: smoke-renewed-${{ matrix.name }}
      - uses: ./
        with:
          action: acquire
          lock_name: smoke-kept-${{ matrix.name }}
          timeout: 0

  released:
    needs: hold
    if: ${{ !cancelled() }}
    strategy:
      fail-fast: false
      matrix:
        name: [linux, macos, windows, container]
    runs-on: ubuntu-latest
    timeout-minutes: 10
    env:
      GH_TOKEN: ${{ github.token }}
      NAME: ${{ matrix.name }}
    steps:
      - uses: actions/checkout@v5
      - name: The post step gave back its lock, and left action-lock's
        run: |
          left=$(gh api "repos/$GITHUB_REPOSITORY/git/matching-refs/locks/smoke-" \
            --jq ".[].ref | select(endswith(\"-$NAME\"))")
          test "$left" = "refs/locks/smoke-kept-$NAME"
      - id: release
        if: always()
        uses: ./
        with:
          action: release
          lock_name: smoke-kept-${{ matrix.name }}
      - env:
          STATUS: ${{ steps.release.outputs.status }}
        run: test "$STATUS" = released

  postgres:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { container: "", host: localhost }
          - { container: "python:3.9-slim", host: postgres }
    runs-on: ubuntu-latest
    container: ${{ matrix.container }}
    timeout-minutes: 10
    permissions:
      contents: read
    services:
      postgres:
        image: postgres:18
        env:
          POSTGRES_PASSWORD: smoke-test
        ports: ["5432:5432"]
        options: --health-cmd "pg_isready -h localhost" --health-interval 2s --health-retries 30
    env:
      MUTEX_DATABASE_URL: postgres://postgres:smoke-test@${{ matrix.host }}/postgres?sslmode=disable
    steps:
      - uses: actions/checkout@v5
      # Post steps run in reverse, so this one runs after the Action's.
      - name: Write a check for the end of the job
        run: |
          mkdir after
          echo '{name: after, runs: {using: node24, main: main.cjs, post: post.cjs}}' >after/action.yml
          touch after/main.cjs
          cat >after/post.cjs <<'END'
          const list = require("node:child_process").execSync("python3 mutex.py --json list");
          require("node:assert").deepEqual(JSON.parse(list).locks, []);
          END
      - uses: ./after
      - uses: ./
        with:
          command: lock
          id: smoke
          expiration: 10
      - run: sleep 20
      - uses: ./
        with:
          command: check
          id: smoke
