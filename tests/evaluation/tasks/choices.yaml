task: updraft_choices
tag: updraft
dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/evaluation/tasks/choices.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_norm, aggregation: mean, higher_is_better: true}
