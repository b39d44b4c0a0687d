# From the root of the checkout: docker build -f examples/deploy/Dockerfile -t pulse .
FROM python:3.12 AS build
WORKDIR /source
COPY . .
# This stage has the C compiler that the fast kernels need. Without them, the last command fails.
RUN python -m venv /opt/pulse \
    && /opt/pulse/bin/pip install --no-cache-dir ".[s3,gcs,ssh,hub,metrics]" \
    && PULSE_KERNEL=portable /opt/pulse/bin/pulse --version

FROM python:3.12-slim
COPY --from=build /opt/pulse /opt/pulse
RUN useradd --create-home --uid 1000 pulse
ENV PATH=/opt/pulse/bin:$PATH
USER 1000
ENTRYPOINT ["pulse"]
