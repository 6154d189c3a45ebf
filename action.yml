name: crosstrain check
description: Rehearse a PyTorch program on virtual devices, and annotate its faults
inputs:
  program:
    description: The script, notebook or `-m module`, with its arguments, quoted as for a shell
    required: true
  flags:
    description: Flags of `crosstrain check`, such as `--devices 2 --strict`
    default: ""
runs:
  using: composite
  steps:
    - shell: bash
      run: python -m pip install --quiet "$GITHUB_ACTION_PATH"
    - shell: python
      # The inputs are split into words and never given to a shell, so that a branch's name cannot become a command.
      env:
        CROSSTRAIN_FLAGS: ${{ inputs.flags }}
        CROSSTRAIN_PROGRAM: ${{ inputs.program }}
      run: |
        import os, shlex, subprocess, sys
        words = [*shlex.split(os.environ["CROSSTRAIN_FLAGS"]), *shlex.split(os.environ["CROSSTRAIN_PROGRAM"])]
        sys.exit(subprocess.call([sys.executable, "-m", "crosstrain", "check", "--format", "github", *words]))
