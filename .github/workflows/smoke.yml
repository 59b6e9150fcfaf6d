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
          test ! -e .mutex-post-step-2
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

  # Git refs are safe only if a job's token may call updateRefs, and it compares before it swaps.
  update-refs:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    env:
      TOKEN: ${{ github.token }}
    steps:
      - name: A change lands only if every ref is where it was expected
        run: |
          api() { curl -fsS -H "Authorization: Bearer $TOKEN" "$@"; }
          repository=$GITHUB_API_URL/repos/$GITHUB_REPOSITORY
          node=$(api "$repository" | jq -r .node_id)
          none=0000000000000000000000000000000000000000 one=$GITHUB_SHA
          tree=$(api "$repository/git/commits/$one" | jq -r .tree.sha)
          two=$(api "$repository/git/commits" -d "{\"message\": \"Smoke test\", \"tree\": \"$tree\"}" | jq -r .sha)
          a=refs/locks/swap-$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT-a b=refs/locks/swap-$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT-b

          # expect landed|refused "REF BEFORE AFTER"...
          expect() {
            answer=$(jq -n --arg node "$node" '{
              query: "mutation($input: UpdateRefsInput!) { updateRefs(input: $input) { clientMutationId } }",
              variables: {input: {repositoryId: $node, refUpdates: [
                $ARGS.positional[] | split(" ") | {name: .[0], beforeOid: .[1], afterOid: .[2], force: true}
              ]}}}' --args "${@:2}" | api "$GITHUB_GRAPHQL_URL" -d @-)
            echo "$*: $answer"
            test "$(jq -r 'if .errors then "refused" else "landed" end' <<<"$answer")" = "$1"
          }
          expect landed "$a $none $one"
          expect refused "$a $none $two"
          expect refused "$a $two $none"
          expect refused "$b $none $one" "$a $two $one"
          expect landed "$b $none $one" "$a $one $two"
          expect landed "$b $one $none" "$a $two $none"

  # Nothing unlocks smoke-run. So each run gets it only by hearing that the one before has finished.
  first-of-a-run:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      actions: read
      contents: write
    outputs:
      token: ${{ steps.lock.outputs.fencing-token }}
    steps:
      - uses: actions/checkout@v5
      - id: lock
        uses: ./
        with:
          id: smoke-run
          scope: run
          expiration: 365d
          max-wait: 1m

  later-in-a-run:
    needs: first-of-a-run
    strategy:
      matrix:
        leg: [one, two]
    runs-on: ubuntu-latest
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v5
      - id: lock
        uses: ./
        with:
          id: smoke-run
          scope: run
          expiration: 365d
          max-wait: 0
          fencing-token: ${{ needs.first-of-a-run.outputs.token }}
      - name: It is the same acquisition
        env:
          GOT: ${{ steps.lock.outputs.fencing-token }}
          WANTED: ${{ needs.first-of-a-run.outputs.token }}
        run: test "$GOT" = "$WANTED"

  # On SQLite, since git refs have no readers, queue or freezes.
  steering:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
      - run: echo "MUTEX_DATABASE_URL=sqlite://$RUNNER_TEMP/smoke.db" >>"$GITHUB_ENV"
      - uses: ./
        with: { id: read, shared: true }
      - name: A second reader gets in, and a writer does not
        run: |
          python3 mutex.py try-lock read --shared -- true
          python3 mutex.py try-lock read -E 0 -- false
      - uses: ./
        with: { id: newest, supersede: 2, priority: 9 }
      - name: A step inherits the job's lock
        run: python3 mutex.py try-lock newest --inherit -- true
      - id: older
        uses: ./
        with: { id: newest, supersede: 1, fail-on-superseded: false }
      - id: freeze
        uses: ./
        with: { command: freeze, id: prod/*, reason: Smoke test, allow: hotfix }
      - name: Only the allowed owner gets through the freeze
        run: |
          python3 mutex.py try-lock prod/api -E 0 -- false
          python3 mutex.py try-lock prod/api -o hotfix --min-hold 1h -- true
      - id: thaw
        uses: ./
        with: { command: thaw, id: prod/* }
      - id: break
        uses: ./
        with: { command: break, id: prod/api, reason: Smoke test, now: true }
      - id: wait
        uses: ./
        with: { command: wait, id: prod/api, max-wait: 0 }
      - uses: ./
        with: { id: hourly, min-hold: 1h, expiration: 10 }
      - name: Each step had the status that it should, and the minimum hold outlasts the lease
        env:
          GOT: >-
            ${{ steps.older.outputs.status }} ${{ steps.freeze.outputs.status }}
            ${{ steps.thaw.outputs.status }} ${{ steps.break.outputs.status }}
            ${{ steps.wait.outputs.status }}
        run: |
          test "$GOT" = "superseded frozen thawed broken free"
          python3 mutex.py --json status hourly |
            jq -e '(.lock.expiresAt[:19] + "Z" | fromdate) > now + 3000'
