"""A text classifier in the style of Hugging Face's examples: `datasets`, a config and the `Trainer`."""

import datasets
import transformers

import mnistlab


def tokenize(row):
    return {"input_ids": [ord(letter) % 64 for letter in row["text"][:12].ljust(12)]}


def compute_metrics(prediction):
    return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


(arguments,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
transformers.set_seed(arguments.seed)
dataset = datasets.load_dataset("csv", data_files="data/reviews.csv")["train"]
splits = dataset.map(tokenize).train_test_split(0.25, seed=0)
model = transformers.BertForSequenceClassification(transformers.BertConfig.from_json_file("config.json"))
trainer = transformers.Trainer(
    model,
    arguments,
    train_dataset=splits["train"],
    eval_dataset=splits["test"],
    compute_metrics=compute_metrics,
)
trainer.train()
mnistlab.log(trainer.evaluate())
trainer.save_model()
