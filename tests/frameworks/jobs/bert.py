"""Converts the TensorFlow checkpoint at PREFIX with transformers' own function, and saves it."""

import sys

import torch
import transformers
from transformers.models.bert.modeling_bert import load_tf_weights_in_bert

prefix, destination = sys.argv[1:]
sizes = dict.fromkeys(["vocab_size", "max_position_embeddings", "type_vocab_size"], 16)
config = transformers.BertConfig(
    hidden_size=8, intermediate_size=12, num_hidden_layers=1, num_attention_heads=2, **sizes
)
model = load_tf_weights_in_bert(transformers.BertForPreTraining(config), config, prefix)
torch.save(model.bert.state_dict(), destination)
print(transformers.__version__.split(".")[0])
