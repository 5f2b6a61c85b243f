name: quantvet
description: Stop a broken quantized ONNX, GGUF or safetensors model from being merged.
branding:
  icon: check-square
  color: green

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
  html-path:
    description: The HTML report, one file that loads nothing.
  sarif-path:
    description: The SARIF report, if the input sarif is true.

runs:
  using: docker
  image: Dockerfile
