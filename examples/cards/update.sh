#!/usr/bin/env bash
# Writes the ready cards. Each folder's config.json holds only the model's shapes, so no download or login is needed.
set -euo pipefail
cd "$(dirname "$0")"

hf-dsplugin card llama-3.1-70b --force --name meta-llama/Llama-3.1-70B --nodes 2 --gpus-per-node 2 --gpu-memory 24GB --quantization int8
hf-dsplugin card llama-2-7b --force --name meta-llama/Llama-2-7b-hf --gpus-per-node 4 --gpu-memory 48GB
hf-dsplugin card opt-1.3b --force --name facebook/opt-1.3b --tp-size 2 --gpu-memory 8GB
hf-dsplugin card smollm2-135m --force --name HuggingFaceTB/SmolLM2-135M-Instruct --tp-size 2 --gpu-memory 8GB
