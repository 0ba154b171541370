# The server with one model inside, so that it starts without a network. docs/deploying.md explains it.
FROM python:3.11-slim AS build
COPY . /source
RUN python -m venv /opt/modelyard && /opt/modelyard/bin/pip install --no-cache-dir "/source[server]"

ARG TASK=text-generation
ARG MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
RUN --mount=type=secret,id=HF_TOKEN,env=HF_TOKEN /opt/modelyard/bin/python -c \
    'import sys, modelyard; _, task, model = sys.argv; modelyard.build_pipeline(task, model, config={"name": model}).save_pretrained("/model")' \
    "$TASK" "$MODEL" && chmod -R a+rX /model

FROM python:3.11-slim
COPY --from=build /opt/modelyard /opt/modelyard
COPY --from=build /model /model
RUN useradd --uid 10001 modelyard && install -d -o modelyard /cache
USER 10001
ENV PATH=/opt/modelyard/bin:$PATH MODELYARD_CACHE=/cache HF_HUB_OFFLINE=1
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=5m CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/ready')"]
ENTRYPOINT ["modelyard", "serve", "/model", "--host=0.0.0.0", "--log-format=json"]
