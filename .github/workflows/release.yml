# Builds a release's wheel, image and chart, and attaches them to the run. Nothing is pushed to a registry.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  build:
    needs: ci
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Build the wheel, which must have the tag's version
        run: |
          make wheel
          mkdir dist
          cp "build/wheel/toolcall_proxy-${GITHUB_REF_NAME#v}-py3-none-any.whl" dist
      - name: Build the image
        run: |
          version=${GITHUB_REF_NAME#v}
          docker build --tag "toolcall-proxy:$version" .
          docker run --rm --entrypoint toolcall-proxy "toolcall-proxy:$version" --version
          docker save --output "dist/toolcall-proxy-$version-image.tar" "toolcall-proxy:$version"
      - name: Build the chart
        run: helm package deploy/helm/toolcall-proxy --destination dist
      - uses: actions/upload-artifact@v5
        with:
          name: toolcall-proxy-${{ github.ref_name }}
          path: dist
          if-no-files-found: error
