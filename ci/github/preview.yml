# Comments on a pull request with its change in hourly cost. Copy it to .github/workflows/; see docs/ci.md.
name: Preview

on: pull_request # never pull_request_target, which would run a fork's code with your secrets

permissions: {}

concurrency: # a preview changes nothing, so a newer one may cancel it
  group: gpufleet-preview-${{ github.event.pull_request.number }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

env:
  STACK: ${{ vars.STACK || 'dev' }} # dev is the name that `gpufleet init` gives

jobs:
  # This needs no credentials, so forks get it too.
  validate:
    runs-on: ubuntu-latest
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: python3 -m venv .venv && .venv/bin/pip install --requirement requirements.txt
      - run: .venv/bin/gpufleet validate "Pulumi.$STACK.yaml"

  preview:
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest # it must reach your SSH hosts
    environment: gpufleet-preview
    timeout-minutes: 30
    permissions:
      contents: read
      id-token: write # for the cloud's role
      pull-requests: write # for the comment
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: |
          python3 -m venv .venv && .venv/bin/pip install --requirement requirements.txt
          echo "$PWD/.venv/bin" >>"$GITHUB_PATH"
      - uses: pulumi/actions@v6 # with no command, it only installs the CLI
      - uses: aws-actions/configure-aws-credentials@v6
        with:
          role-to-assume: ${{ vars.AWS_ROLE_ARN }}
          aws-region: ${{ vars.AWS_REGION }}
      - id: preview
        env:
          PULUMI_BACKEND_URL: ${{ vars.PULUMI_BACKEND_URL }}
          PULUMI_CONFIG_PASSPHRASE: ${{ secrets.PULUMI_CONFIG_PASSPHRASE }}
        run: pulumi preview --stack "$STACK" --refresh --json --show-sames | gpufleet cost-diff - >cost.md
      - if: ${{ !cancelled() }} # a failed preview's errors are worth a comment too
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          [ -s cost.md ] || echo "The preview did not run. See the job's log." >cost.md
          cat cost.md >>"$GITHUB_STEP_SUMMARY"
          gh pr comment "$NUMBER" --body-file cost.md --edit-last --create-if-none
