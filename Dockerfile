ARG BASE_IMAGE=python:3.11-slim-bookworm

# The commit hook asks git for deleted files. Its one program is enough, without Perl and the helpers.
FROM ${BASE_IMAGE} AS git
WORKDIR /tmp
RUN apt-get update --quiet=2 && apt-get download --quiet=2 git && dpkg-deb --extract git_*.deb /git

FROM ${BASE_IMAGE} AS kernels
RUN apt-get update --quiet=2 && apt-get install --quiet=2 --no-install-recommends gcc libc6-dev > /dev/null
COPY validator/kernels /kernels
RUN python3 -B /kernels/build.py

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /opt/quantvet
COPY requirements.txt ./
# pip lives in an environment of its own, and compiles nothing: most modules are never imported.
# libonnxruntime is for programs in C; the Python module holds its own copy.
RUN python3 -m venv /tmp/pip \
    && python3 -m venv --without-pip . \
    && /tmp/pip/bin/pip --python bin/python install --quiet --no-compile --no-deps --only-binary :all: \
        --requirement requirements.txt \
    && /tmp/pip/bin/pip --python bin/python check \
    && cd lib/python*/site-packages \
    && rm -rf onnx/backend/test onnxruntime/capi/libonnxruntime.so* onnxruntime/tools onnxruntime/transformers \
    && find . -type d -name tests -prune -exec rm -rf {} + \
    && echo /opt/quantvet/source > quantvet.pth
# quantvet itself is copied: building a wheel would download a build backend first.
COPY LICENSE entrypoint.py ./
COPY validator source/validator
COPY --from=kernels /kernels/*.so source/validator/kernels/
COPY quant_validation*.py source/
# Importing what a run needs leaves its bytecode.
RUN export ORT_DISABLE_TELEMETRY=1 \
    && printf '#!/opt/quantvet/bin/python -I\n' | cat - entrypoint.py > bin/quantvet && chmod +x bin/quantvet \
    && bin/python -m compileall -q source \
    && bin/quantvet --version | grep "compiled kernels" \
    && bin/python -c "import click, gguf, github, jinja2, ml_dtypes, onnx, onnxruntime, regex, yaml"
COPY --from=git /git/usr/bin/git bin/
COPY --from=git /git/usr/share/doc/git/copyright git.copyright

# No USER: the runner's files are writable only by their owner and root.
FROM ${BASE_IMAGE}
COPY --from=build /opt/quantvet /opt/quantvet
ENV PATH=/opt/quantvet/bin:${PATH}
# No shell, which would drop the hyphenated INPUT_ variables; -I, since the job's PYTHONPATH arrives here too.
ENTRYPOINT ["/opt/quantvet/bin/python", "-I", "-X", "utf8", "/opt/quantvet/entrypoint.py"]
