"""A Trainer of a tiny GPT-2, with dropout, whose epochs and saves do not line up."""

import peft
import torch
import transformers

import tsckpt.transformers


def new_model(is_lora=False, **sizes):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 8, "vocab_size": 32} | sizes
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True)
    return peft.get_peft_model(model, lora) if is_lora else model


class Bare(torch.nn.Embedding):
    """A model that is no `PreTrainedModel`."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(32, 4)

    def forward(self, input_ids, labels):
        return {"loss": torch.dropout(super().forward(input_ids), 0.1, True).square().mean()}


def new_trainer(folder, model=None, kind=tsckpt.transformers.Trainer, callbacks=None, **options):
    rows = torch.randint(32, (16, 8), generator=torch.Generator().manual_seed(1))
    data = [{"input_ids": row, "labels": row} for row in rows]
    defaults = {"max_steps": 11, "save_steps": 3, "per_device_train_batch_size": 2}
    defaults |= {"learning_rate": 0.01, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder), **defaults | options)
    trainer = kind(
        model or new_model(), arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer
