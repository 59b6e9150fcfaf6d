name: Release

on:
  workflow_dispatch:
    inputs:
      version:
        description: The version to release, as X.Y.Z
        required: true
      dry-run:
        description: Build and test, but push and publish nothing
        type: boolean
        default: false
      allow-existing:
        description: Replace a version that is already released
        type: boolean
        default: false
      allow-lower:
        description: Release a version below the highest (a back-port)
        type: boolean
        default: false

permissions:
  contents: read

concurrency: release

jobs:
  publish:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install -y pgbouncer fakeroot wine wine64
      - run: |
          git config user.name 'github-actions[bot]'
          git config user.email '41898282+github-actions[bot]@users.noreply.github.com'
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
          VERSION: ${{ inputs.version }}
          DRY_RUN: ${{ inputs.dry-run || '' }}
          ALLOW_EXISTING: ${{ inputs.allow-existing || '' }}
          ALLOW_LOWER: ${{ inputs.allow-lower || '' }}
        run: >-
          python3 contrib/release/release.py publish ${DRY_RUN:+--dry-run}
          ${ALLOW_EXISTING:+--allow-existing} ${ALLOW_LOWER:+--allow-lower} -- "$VERSION"

  verify:
    needs: publish
    if: ${{ !inputs.dry-run }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
      - name: Check the published files
        env:
          GH_TOKEN: ${{ github.token }}
          VERSION: ${{ inputs.version }}
        run: python3 contrib/release/release.py verify -- "$VERSION" "$GITHUB_REPOSITORY"
      - name: Check the published Action
        uses: ./.release-check
