# A pair also changes with its external data, side files and config, which have no telling suffix, so the hooks are
# given every file. They run even if there is none, because pre-commit does not pass deleted files. A name that starts
# with a dash would be read as a flag; quantvet asks git for those, too.
- id: quantvet
  name: quantvet
  description: Check the quantized ONNX, GGUF and safetensors models that a commit touches.
  entry: quantvet check --changed
  language: python
  additional_dependencies: [gguf, huggingface_hub]
  files: ^[^-]
  types: []
  types_or: [file, symlink]
  always_run: true
  require_serial: true
  stages: [pre-commit, pre-merge-commit, pre-push, manual]
  minimum_pre_commit_version: 3.2.0

- id: quantvet-docker
  name: quantvet
  description: The same check, in the Action's container.
  entry: quantvet check --changed
  language: docker
  files: ^[^-]
  types: []
  types_or: [file, symlink]
  always_run: true
  require_serial: true
  stages: [pre-commit, pre-merge-commit, pre-push, manual]
  minimum_pre_commit_version: 3.2.0
