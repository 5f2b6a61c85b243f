# The same inputs and outputs as ../action.yml, which a test holds it to.
name: quantvet without Docker
description: Stop a broken quantized ONNX, GGUF or safetensors model from being merged, on Linux, macOS or Windows runners.

inputs:
  quantized-model-path:
    description: Quantized models, as files, folders, globs or hf:// addresses. By default those of the config file, else all that are found. One a line.
  source-model-path:
    description: The float model or checkpoint, a folder in which to find it, or an hf:// address. By default from the config file, else paired by name or by content.
  quant-config:
    description: What the quantizer was told to leave alone, as JSON or the path of a JSON file.
  source-model-dir:
    description: The folder with the source's side files. By default the source's own.
  quantized-model-dir:
    description: The folder with the quantized model's side files. By default the model's own.
  ignore:
    description: Globs of side files to leave out. One a line.
  ignore-rules:
    description: Ids of rules to turn off. One a line.
  strict:
    description: Make warnings fail.
    default: "false"
  targets:
    description: The runtimes that must accept the model. `quantvet targets` lists them. One a line.
  tensor-shard:
    description: Judge only part I of N of each model's weights, written I/N, so that several runners share one model.
  run:
    description: Also run both models and compare their outputs.
    default: "false"
  sample-inputs:
    description: 'Inputs to run the models on: an .npz file, a folder of samples, or text with one sample a line. By default they are generated.'
  rtol:
    description: The relative tolerance for outputs.
  atol:
    description: The absolute tolerance for outputs.
  min-sqnr:
    description: The lowest signal to noise ratio that an output may have, in dB.
  min-cosine:
    description: The lowest cosine similarity that an output may have.
  max-kl:
    description: For a language model, the largest KL divergence from its source, in nats a token.
  advise:
    description: When the models are run, also rank the nodes that are best left in float.
    default: "false"
  advise-seconds:
    description: The time that ranking the nodes may take, in seconds. By default 120.
  custom-op-library:
    description: A library of custom operators for onnxruntime. It is native code, so never take it from a fork.
  llama-cpp:
    description: The folder of llama.cpp's programs, which run GGUF models. By default they are sought on PATH. They are native code, so never take them from a fork.
  libggml:
    description: llama.cpp's ggml library, as the reference encoder for GGUF. It is native code, so never take it from a fork.
  imatrix:
    description: The importance matrix that the GGUF model was quantized with.
  config:
    description: The config file. By default quantvet.toml, or [tool.quantvet] in pyproject.toml.
  baseline:
    description: A JSON report of the base branch to compare with.
  fail-on:
    description: Fail on `any` error, or only on those that are `new` since the baseline.
    default: any
  shard:
    description: Take only part I of N of the pairs, written I/N. The parts are of about equal size.
  stream:
    description: Read the weights of hf:// models by range and store none. By default only if they would not fit the disk.
    default: "false"
  receipt:
    description: Write a receipt here, an unsigned in-toto Statement of the files and the verdict, for `quantvet verify`.
  comment:
    description: When to start a pull request comment, one of `always`, `failure` and `never`.
    default: always
  comment-key:
    description: Keeps the comments of several jobs apart.
  changed-only:
    description: Check only the pairs whose model, source, data, side files or config changed.
    default: "false"
  reports:
    description: Saved JSON reports to merge and publish instead of checking models, as files, folders or globs. One a line.
  github-token:
    description: The token for the comment and for the list of changed files.
    default: ${{ github.token }}
  report-dir:
    description: The folder that receives validation_report.md, .json and .html.
    default: .
  sarif:
    description: Write validation_report.sarif there too.
    default: "false"

outputs:
  ok:
    description: "`true` if no step failed, else `false`."
    value: ${{ steps.check.outputs.ok }}
  status:
    description: "`success`, `partial` (some work could not be done) or `failed`."
    value: ${{ steps.check.outputs.status }}
  error-count:
    description: The number of errors.
    value: ${{ steps.check.outputs.error-count }}
  warning-count:
    description: The number of warnings.
    value: ${{ steps.check.outputs.warning-count }}
  report-path:
    description: The Markdown report.
    value: ${{ steps.check.outputs.report-path }}
  json-path:
    description: The JSON report.
    value: ${{ steps.check.outputs.json-path }}
  html-path:
    description: The HTML report, one file that loads nothing.
    value: ${{ steps.check.outputs.html-path }}
  sarif-path:
    description: The SARIF report, if the input sarif is true.
    value: ${{ steps.check.outputs.sarif-path }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.11"
        # The job's later steps keep the Python that they had.
        update-environment: false

    - id: install
      name: Install quantvet
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      # -I keeps the checked-out files, which a pull request controls, off Python's path.
      run: |
        if [ "$RUNNER_OS" = Linux ]; then
          # On a self-hosted runner or in a container, this Python does not find its own library.
          export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
          echo "libraries=$LD_LIBRARY_PATH" >> "$GITHUB_OUTPUT"
        fi
        pins=--constraint=requirements.txt
        # The pinned onnxruntime and cryptography have no wheels for Intel macOS, so pip picks the last that do.
        if [ "$RUNNER_OS $RUNNER_ARCH" = "macOS X64" ]; then pins=--prefer-binary; fi
        venv="$RUNNER_TEMP/quantvet"
        "$PYTHON" -I -m venv "$venv"
        python="$venv/bin/python"
        if [ "$RUNNER_OS" = Windows ]; then python="$venv/Scripts/python.exe"; fi
        cd "$GITHUB_ACTION_PATH/.."
        "$python" -I -m pip install --quiet --disable-pip-version-check --no-compile "$pins" ".[run,gguf,hub]"
        echo "python=$python" >> "$GITHUB_OUTPUT"

    - id: check
      name: Check the models
      shell: bash
      env:
        PYTHON: ${{ steps.install.outputs.python }}
        LD_LIBRARY_PATH: ${{ steps.install.outputs.libraries }}
        INPUT_QUANTIZED_MODEL_PATH: ${{ inputs.quantized-model-path }}
        INPUT_SOURCE_MODEL_PATH: ${{ inputs.source-model-path }}
        INPUT_QUANT_CONFIG: ${{ inputs.quant-config }}
        INPUT_SOURCE_MODEL_DIR: ${{ inputs.source-model-dir }}
        INPUT_QUANTIZED_MODEL_DIR: ${{ inputs.quantized-model-dir }}
        INPUT_IGNORE: ${{ inputs.ignore }}
        INPUT_IGNORE_RULES: ${{ inputs.ignore-rules }}
        INPUT_STRICT: ${{ inputs.strict }}
        INPUT_TARGETS: ${{ inputs.targets }}
        INPUT_TENSOR_SHARD: ${{ inputs.tensor-shard }}
        INPUT_RUN: ${{ inputs.run }}
        INPUT_SAMPLE_INPUTS: ${{ inputs.sample-inputs }}
        INPUT_RTOL: ${{ inputs.rtol }}
        INPUT_ATOL: ${{ inputs.atol }}
        INPUT_MIN_SQNR: ${{ inputs.min-sqnr }}
        INPUT_MIN_COSINE: ${{ inputs.min-cosine }}
        INPUT_MAX_KL: ${{ inputs.max-kl }}
        INPUT_ADVISE: ${{ inputs.advise }}
        INPUT_ADVISE_SECONDS: ${{ inputs.advise-seconds }}
        INPUT_CUSTOM_OP_LIBRARY: ${{ inputs.custom-op-library }}
        INPUT_LLAMA_CPP: ${{ inputs.llama-cpp }}
        INPUT_LIBGGML: ${{ inputs.libggml }}
        INPUT_IMATRIX: ${{ inputs.imatrix }}
        INPUT_CONFIG: ${{ inputs.config }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_FAIL_ON: ${{ inputs.fail-on }}
        INPUT_SHARD: ${{ inputs.shard }}
        INPUT_STREAM: ${{ inputs.stream }}
        INPUT_RECEIPT: ${{ inputs.receipt }}
        INPUT_COMMENT: ${{ inputs.comment }}
        INPUT_COMMENT_KEY: ${{ inputs.comment-key }}
        INPUT_CHANGED_ONLY: ${{ inputs.changed-only }}
        INPUT_REPORTS: ${{ inputs.reports }}
        INPUT_GITHUB_TOKEN: ${{ inputs.github-token }}
        INPUT_REPORT_DIR: ${{ inputs.report-dir }}
        INPUT_SARIF: ${{ inputs.sarif }}
      run: |
        "$PYTHON" -I -X utf8 "$GITHUB_ACTION_PATH/../entrypoint.py"
