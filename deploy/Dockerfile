# From the root of the clone: docker build -f deploy/Dockerfile -t shop:1 .
FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml requirements-dev.txt README.md LICENSE ./
COPY src src
# Add your app's own requirements here.
RUN python -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint requirements-dev.txt ".[server]"

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/onceward onceward \
    && install -d -m 700 -o onceward -g onceward /var/lib/onceward
COPY --from=build /opt/venv /opt/venv
WORKDIR /app
# Your app goes here. No key does: anybody who can pull an image can read all of it.
COPY deploy/shop.py ./
ENV PATH=/opt/venv/bin:$PATH ONCEWARD_HOME=/var/lib/onceward PYTHONUNBUFFERED=1
USER 10001:10001
EXPOSE 8471 9471
ENTRYPOINT ["onceward"]
CMD ["worker", "shop:app", "--monitor", "0.0.0.0:9471"]
