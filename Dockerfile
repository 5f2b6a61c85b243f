ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY requirements.txt ./
RUN python3 -m venv /opt/quantvet \
    && /opt/quantvet/bin/pip install --quiet --no-deps --only-binary :all: --requirement requirements.txt
# The commit hook asks git for deleted files. Its one program is enough, without Perl and the helpers.
RUN apt-get update --quiet=2 && apt-get download --quiet=2 git && dpkg-deb --extract git_*.deb /git \
    && cp /git/usr/bin/git /opt/quantvet/bin/ && cp /git/usr/share/doc/git/copyright /opt/quantvet/git.copyright
COPY . ./
RUN /opt/quantvet/bin/pip install --quiet --no-deps . \
    && /opt/quantvet/bin/pip check \
    && /opt/quantvet/bin/pip uninstall --quiet --yes pip setuptools \
    && cp entrypoint.py /opt/quantvet/ \
    && rm -rf /opt/quantvet/lib/python*/site-packages/onnx/backend/test \
    && find /opt/quantvet/lib -type d -name tests -prune -exec rm -rf {} +

# No USER: the runner's files are writable only by their owner and root.
FROM ${BASE_IMAGE}
COPY --from=build /opt/quantvet /opt/quantvet
ENV PATH=/opt/quantvet/bin:${PATH}
# No shell, which would drop the hyphenated INPUT_ variables; -I, since the job's PYTHONPATH arrives here too.
ENTRYPOINT ["/opt/quantvet/bin/python", "-I", "-X", "utf8", "/opt/quantvet/entrypoint.py"]
