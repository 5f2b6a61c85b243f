name: quantvet
description: Stop a broken quantized ONNX or GGUF model from being merged.
branding:
  icon: check-square
  color: green

inputs:
  quantized-model-path:
    description: Quantized models, as files, folders or globs, one a line. By default those of the config file, else all that are found.
  source-model-path:
    description: The float model that they were made from. By default from the config file, else paired by name.
  source-model-dir:
    description: The folder with the source's side files. By default the source's own.
  quantized-model-dir:
    description: The folder with the quantized model's side files. By default the model's own.
  ignore:
    description: Globs of side files to leave out, one a line.
  quant-config:
    description: What the quantizer was told to leave alone, as JSON or the path of a JSON file.
  config:
    description: The config file. By default quantvet.toml, or [tool.quantvet] in pyproject.toml.
  ignore-rules:
    description: Ids of rules to turn off, one a line or separated by commas.
  strict:
    description: Whether warnings fail the check.
    default: "false"
  run:
    description: Whether to run both models and compare their outputs.
    default: "false"
  sample-inputs:
    description: Inputs to run the models on. By default they are generated.
  rtol:
    description: The relative tolerance for outputs.
  atol:
    description: The absolute tolerance for outputs.
  min-sqnr:
    description: The lowest signal to noise ratio that an output may have, in dB.
  min-cosine:
    description: The lowest cosine similarity that an output may have.
  custom-op-library:
    description: A library of custom operators for onnxruntime. It is native code, so never take it from a fork.
  libggml:
    description: The ggml library, to quantize GGUF tensors anew. It is native code, so never take it from a fork.
  imatrix:
    description: The importance matrix that the GGUF file was quantized with.
  changed-only:
    description: Whether to check only the pairs whose model, source, data, side files or config changed.
    default: "false"
  baseline:
    description: A JSON report of the base branch to compare with.
  fail-on:
    description: "`any` error, or only those that are `new` since the baseline."
    default: any
  shard:
    description: Check only part I of N of the pairs, written as I/N.
  reports:
    description: Saved JSON reports to merge and publish instead of checking models, as files, folders or globs, one a line.
  comment:
    description: When to start a pull request comment, one of `always`, `failure` and `never`.
    default: always
  comment-key:
    description: Keeps the comments of several jobs apart.
  github-token:
    description: The token for the comment and for the list of changed files.
    default: ${{ github.token }}
  report-dir:
    description: The folder that receives validation_report.md and validation_report.json.
    default: .
  sarif:
    description: Whether to write validation_report.sarif there too.
    default: "false"

outputs:
  ok:
    description: "`true` if no step failed, else `false`."
  status:
    description: "`success`, `partial` (some work could not be done) or `failed`."
  error-count:
    description: The number of errors.
  warning-count:
    description: The number of warnings.
  report-path:
    description: The Markdown report.
  json-path:
    description: The JSON report.
  sarif-path:
    description: The SARIF report, if the input sarif is true.

runs:
  using: docker
  image: Dockerfile
